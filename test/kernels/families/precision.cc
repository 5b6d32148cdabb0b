#include "test/kernels/family.h"
namespace sluice::test {
Family PrecisionFamily() {
  return {{}, [] { return std::vector<OpCase>(); }};
}
}  // namespace sluice::test
