#include "kernels/shared/routing.h"

#include "core/ops/ops.h"

namespace sluice {

Routes RoutesOf(const KernelSpec& spec) {
  const TensorType& choices = spec.inputs[2];
  const int64_t matrices = (spec.op == &ops::kRoutedMatMul ? spec.inputs[1] : spec.outputs[0]).shape[0];
  return {choices.size(), choices.size() / choices.shape[0], matrices, matrices / choices.shape[0]};
}

}  // namespace sluice
