#include "core/ops/cross_entropy.h"

namespace sluice::ops {
// Not built.
const OpDef kClassSums{.name = "class_sums"};
const OpDef kClassSumsGrad{.name = "class_sums_grad"};
}  // namespace sluice::ops
