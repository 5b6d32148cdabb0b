#include "kernels/shared/attention_math.h"

#include <cmath>

#include "core/backend/kernel_spec.h"
#include "core/ops/attention.h"

namespace sluice {

AttentionGeometry AttentionGeometryOf(const KernelSpec& spec) {
  const Shape& q = spec.inputs[0].shape;
  const ops::AttentionAttrs& attrs = spec.attrs.As<ops::AttentionAttrs>();
  const double rate = attrs.dropout;
  return {.samples = q[0],
          .heads = q[1],
          .queries = q[2],
          .keys = spec.inputs[1].shape[2],
          .size = q[3],
          .scale = static_cast<float>(attrs.scale),
          .causal = attrs.causal,
          .dropout = {.threshold = static_cast<int32_t>(std::ceil(rate * kDropoutDraws)),
                      .gain = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0,
                      .key = attrs.key,
                      .first_sample = attrs.first_sample,
                      .first_head = attrs.first_head,
                      .all_heads = attrs.all_heads}};
}

HeadStrides HeadStridesOf(const TensorType& type) {
  const std::vector<int64_t> strides = type.strides();
  return {strides[0], strides[1], strides[2]};
}

}  // namespace sluice
