#include "kernels/shared/attention_math.h"

#include <algorithm>
#include <cmath>

#include "core/backend/kernel_spec.h"
#include "core/ops/attention.h"

namespace sluice {

AttentionGeometry AttentionGeometryOf(const KernelSpec& spec) {
  const Shape& q = spec.inputs[0].shape;
  const Shape& k = spec.inputs[1].shape;
  const ops::AttentionAttrs& attrs = spec.attrs.As<ops::AttentionAttrs>();
  const double rate = attrs.dropout;
  return {.samples = q[0],
          .heads = q[1],
          .group = k[1] > 0 ? q[1] / k[1] : 1,
          .queries = q[2],
          .keys = k[2],
          .size = q[3],
          .scale = static_cast<float>(attrs.scale),
          .causal = attrs.causal,
          .window = std::min(attrs.window.value_or(kWidestWindow), kWidestWindow),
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

bool HasFewQueries(const KernelSpec& spec) {
  constexpr int64_t kMostQueries = 4;
  return spec.op == &ops::kAttention && spec.inputs[0].shape[2] <= kMostQueries &&
         spec.inputs[0].size() > 0 && spec.attrs.As<ops::AttentionAttrs>().dropout == 0;
}

}  // namespace sluice
