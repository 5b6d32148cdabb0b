#include "kernels/shared/attention_math.h"

#include <cmath>

#include "core/backend/kernel_spec.h"

namespace sluice {

AttentionGeometry AttentionGeometryOf(const KernelSpec& spec) {
  const Shape& q = spec.inputs[0].shape;
  const Attrs& attrs = spec.attrs;
  const double rate = attrs.Float("dropout");
  return {.samples = q[0],
          .heads = q[1],
          .queries = q[2],
          .keys = spec.inputs[1].shape[2],
          .size = q[3],
          .scale = static_cast<float>(attrs.Float("scale")),
          .causal = attrs.Int("causal") != 0,
          .dropout = {.threshold = static_cast<int32_t>(std::ceil(rate * kDropoutDraws)),
                      .gain = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0,
                      .key = static_cast<uint64_t>(attrs.Int("key")),
                      .first_sample = attrs.Int("first_sample"),
                      .first_head = attrs.Int("first_head"),
                      .all_heads = attrs.Int("all_heads")}};
}

HeadStrides HeadStridesOf(const TensorType& type) {
  const std::vector<int64_t> strides = type.strides();
  return {strides[0], strides[1], strides[2]};
}

}  // namespace sluice
