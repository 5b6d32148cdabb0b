#include "kernels/cuda/tensor_cores.h"

#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "kernels/cuda/attention_sizes.h"
#include "kernels/cuda/conv_sizes.h"
#include "kernels/cuda/product_sizes.h"

namespace sluice::cuda {

std::string_view WithoutTensorCores(const KernelSpec& spec) {
  // A product leads a chain only on tensor cores.
  if (spec.op->flops == nullptr || !spec.attrs.Has<ops::Rounding>()) return "";
  if (spec.op == &ops::kAttention || spec.op == &ops::kAttentionGrad) {
    // A plan does not know its GPU. The older kinds have no reasons that these two lack.
    const KernelSpec attention = ops::Unstacked(spec);
    const std::string_view objection = ObjectionOnGpu(attention, kHopper);
    return !objection.empty() ? objection : ObjectionOnGpu(attention, kBlackwell);
  }
  if (spec.op == &ops::kGroupedMatMul || spec.attrs.Has<ops::RoutedMatMulAttrs>())
    return ObjectionToCutlass(spec);
  if (spec.inputs[0].dtype == DType::kF32 && !spec.attrs.As<ops::Rounding>().tf32) return "it is in f32";
  if (spec.attrs.Has<ops::ConvAttrs>())
    return spec.attrs.As<ops::ConvAttrs>().groups > 1 && WeightOf(spec).shape[1] == 1 ? "it is depthwise"
                                                                                      : "";
  // cuBLASLt's engines for tensor cores move at least four bytes at a time.
  const auto even = [](const TensorType& type) { return type.shape.back() * SizeOf(type.dtype) % 4 == 0; };
  return spec.op != &ops::kMatMul || (even(spec.inputs[0]) && even(spec.inputs[1]) && even(spec.outputs[0]))
             ? ""
             : "a row has an odd length";
}

}  // namespace sluice::cuda
