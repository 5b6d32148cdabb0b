#include "test/kernels/family.h"
namespace sluice::test {
Family CrossEntropyFamily() {
  return {{}, [] { return std::vector<OpCase>(); }};
}
}  // namespace sluice::test
