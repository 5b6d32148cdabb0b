#include "test/kernels/family.h"
namespace sluice::test {
Family AttentionFamily() {
  return {{}, [] { return std::vector<OpCase>(); }};
}
}  // namespace sluice::test
