#include "kernels/cuda/conv_sizes.h"

#include <algorithm>
#include <numeric>

#include "core/backend/target.h"
#include "core/ops/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {

int64_t PaddedSize(const KernelSpec& spec, const TensorType& operand) {
  const DType dtype = spec.inputs[0].dtype;
  if (dtype == DType::kF32 && !spec.attrs.As<ops::Rounding>().tf32) return operand.size();
  const int64_t groups = spec.attrs.As<ops::ConvAttrs>().groups;
  const TensorType& weight = WeightOf(spec);
  const int64_t depth = weight.shape[1];
  // Depthwise convolutions and ResNeXt's have engines of their own, which need no copy.
  if (groups > 1 && (depth == 1 || (depth == 4 && weight.shape[0] == 4 * groups))) return operand.size();
  const int64_t multiple = WideLanesOf(dtype);
  Shape shape = operand.shape;
  const bool is_weight = &operand == &weight;
  shape[1] = RoundUp(shape[1], is_weight ? multiple : groups * multiple);
  if (is_weight) shape[0] = RoundUp(shape[0], groups * multiple);
  return ElementCount(shape);
}

int64_t SamplesInPart(const KernelSpec& spec) {
  const int64_t limit = spec.attrs.As<ops::ConvAttrs>().most_elements;
  const TensorType& x = spec.inputs[0];
  const TensorType& y = IsWeightGradient(spec) ? spec.inputs[1] : spec.outputs[0];
  const int64_t batch = x.shape[0];
  const int64_t elements = std::max(PaddedSize(spec, x), PaddedSize(spec, y));
  if (elements <= limit) return batch;
  // Each part must begin where a buffer might.
  const int64_t step =
      kBufferAlignment / std::gcd(kBufferAlignment, std::gcd(x.bytes() / batch, y.bytes() / batch));
  const int64_t most = limit / (elements / batch) / step * step;
  return most == 0 ? batch : RoundUp(CeilDiv(batch, CeilDiv(batch, most)), step);
}

KernelSpec PartOfBatch(KernelSpec spec, int64_t samples) {
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    if (IsImages(spec, i)) spec.inputs[i].shape[0] = samples;
  }
  if (IsWeightGradient(spec)) {
    spec.outputs[0].dtype = DType::kF32;
  } else {
    spec.outputs[0].shape[0] = samples;
  }
  return spec;
}

int64_t KeptForPart(const KernelSpec& spec) {
  return IsWeightGradient(spec) ? RoundUp(spec.outputs[0].size() * SizeOf(DType::kF32), kBufferAlignment) : 0;
}

}  // namespace sluice::cuda
