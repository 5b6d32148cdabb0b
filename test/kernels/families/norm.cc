#include "test/kernels/family.h"
namespace sluice::test {
Family NormFamily() {
  return {{}, [] { return std::vector<OpCase>(); }};
}
}  // namespace sluice::test
