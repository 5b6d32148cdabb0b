#include "kernels/cuda/attention_sizes.h"

#include <algorithm>

#include "core/backend/target.h"
#include "core/ops/attention.h"
#include "kernels/cuda/switches.h"
#include "kernels/shared/attention_math.h"

namespace sluice::cuda {
namespace {

// For each buffer that grows with the square of the length.
constexpr int64_t kMostForPairs = int64_t{1} << 30;

const ops::AttentionAttrs& AttentionOf(const KernelSpec& spec) {
  return spec.attrs.As<ops::AttentionAttrs>();
}

bool HasNarrowWindow(const KernelSpec& spec) {
  return AttentionOf(spec).window.value_or(kWidestWindow) < spec.inputs[0].shape[2];
}

int64_t BiasBytes(const KernelSpec& spec) {
  const ops::AttentionAttrs& attrs = AttentionOf(spec);
  if (!attrs.segments && !attrs.offsets && (!HasNarrowWindow(spec) || BandOf(spec).window != 0)) return 0;
  const TensorType& q = spec.inputs[0];
  return q.shape[0] * q.shape[2] * spec.inputs[1].shape[2] * SizeOf(q.dtype);
}

// In order to repeat its bits, cuDNN's gradient stores that of every score.
int64_t ScoreGradientBytes(const KernelSpec& spec) {
  const TensorType& q = spec.inputs[0];
  return q.shape[0] * q.shape[1] * RoundUp(q.shape[2], kCudnnTile) *
         RoundUp(spec.inputs[1].shape[2], kCudnnTile) * SizeOf(q.dtype);
}

int64_t CudnnBytes(const KernelSpec& spec) {
  constexpr int64_t kDescriptorBytes = 4096;
  if (spec.op != &ops::kAttentionGrad) return kDescriptorBytes;
  const Shape& q = spec.inputs[0].shape;
  const Shape& k = spec.inputs[1].shape;
  const auto for_all_heads = [&](int64_t rows, DType dtype) {
    return q[0] * q[1] * RoundUp(rows, kCudnnTile) * RoundUp(q[3], kCudnnTile / 2) * SizeOf(dtype);
  };
  // Some engines hold the sums of dq twice. Grouped heads each have a dk and a dv, which are then added.
  const int64_t for_dq =
      AttentionOf(spec).rounding.repeatable ? ScoreGradientBytes(spec) : 2 * for_all_heads(q[2], DType::kF32);
  const int64_t for_groups = k[1] != q[1] ? 2 * for_all_heads(k[2], spec.inputs[0].dtype) : 0;
  return kDescriptorBytes + spec.inputs[4].bytes() + for_dq + for_groups;
}

}  // namespace

std::string_view ObjectionToFusing(const KernelSpec& spec) {
  const TensorType& q = spec.inputs[0];
  const ops::AttentionAttrs& attrs = AttentionOf(spec);
  if (!Enabled(Optimization::kFusedAttention)) return "fused_attention is turned off";
  if (q.dtype == DType::kF32) return "cuDNN's attention needs 16 bits";
  if (attrs.dropout != 0 && !attrs.local_draws) return "its dropout must not depend on the rank's share";
  if (static_cast<float>(attrs.dropout) == 1) return "it drops everything";
  // Kernels of this kind may take a row's maximum before they scale it.
  if (!(attrs.scale > 0)) return "the scale is not positive";
  if (q.shape[3] % 8 != 0 || q.shape[3] > 256) return "the head size is not a multiple of 8 up to 256";
  // PyTorch, too, keeps one key from them.
  if (q.size() == 0 || spec.inputs[1].shape[2] < 2) return "it has no query, or fewer than two keys";
  if (HasFewQueries(spec) && (attrs.window || attrs.segments || attrs.offsets))
    return "it is a step of generation";
  if (BiasBytes(spec) > kMostForPairs) return "its mask would take over 1 GiB";
  if (FollowsGradient(spec) && attrs.rounding.repeatable && ScoreGradientBytes(spec) > kMostForPairs)
    return "a gradient that repeats its bits would take over 1 GiB";
  return "";
}

std::string_view ObjectionOnGpu(const KernelSpec& spec, int architecture) {
  if (const std::string_view objection = ObjectionToFusing(spec); !objection.empty()) return objection;
  const ops::AttentionAttrs& attrs = AttentionOf(spec);
  if (spec.inputs[0].shape[3] > 128 && architecture != kHopper)
    return "cuDNN takes a head size above 128 only on sm_90";
  if (!FollowsGradient(spec)) return "";
  if (attrs.dropout != 0 && architecture > kHopper)
    return "after sm_90, cuDNN's gradient may draw another mask than its forward pass";
  const int64_t queries = spec.inputs[0].shape[2];
  const int64_t keys = spec.inputs[1].shape[2];
  // Its kernel then takes the zeros after the last key for keys, and exp(0 - log sum) overflows if all of a
  // row's scores are low. A causal mask hides those zeros only from the queries before them, and a bias from
  // none.
  const bool sees_past_keys = !BandOf(spec).causal || queries > keys || BiasBytes(spec) != 0;
  if (architecture == kHopper && keys % kCudnnTile == kCudnnTile / 2 && sees_past_keys)
    return "on sm_90, cuDNN's gradient may be NaN if the keys end in half a tile";
  if (queries == 1) return "cuDNN's gradient may be NaN for one query";
  if (attrs.rounding.repeatable && architecture > kHopper)
    return "after sm_90, cuDNN's gradient may not repeat its bits";
  return "";
}

bool FollowsGradient(const KernelSpec& spec) {
  return spec.op == &ops::kAttentionGrad || AttentionOf(spec).dropout != 0;
}

AttentionBand BandOf(const KernelSpec& spec) {
  const ops::AttentionAttrs& attrs = AttentionOf(spec);
  if (!attrs.causal || attrs.offsets) return {};
  const bool slides = HasNarrowWindow(spec) && spec.inputs[0].shape[2] <= spec.inputs[1].shape[2];
  return {.causal = true, .window = slides ? *attrs.window : 0};
}

FusedWorkspace FusedWorkspaceOf(const KernelSpec& spec) {
  const ops::AttentionAttrs& attrs = AttentionOf(spec);
  const Shape& q = spec.inputs[0].shape;
  const bool gradient = spec.op == &ops::kAttentionGrad;
  const int64_t bias = BiasBytes(spec);
  const int64_t copy = attrs.offsets ? spec.inputs[1].bytes() : 0;
  int64_t end = 0;
  const auto next = [&](int64_t bytes) {
    const Range part{end, bytes};
    end += RoundUp(bytes, kBufferAlignment);
    return part;
  };
  return {.seed = next(attrs.dropout != 0 ? kBufferAlignment : 0),
          .bias = next(bias),
          .blind = next(bias != 0 && !gradient ? q[0] * q[2] : 0),
          .log_sums = next(bias != 0 && gradient ? spec.inputs[4].bytes() : 0),
          .keys = next(copy),
          .values = next(copy),
          .cudnn = next(CudnnBytes(spec))};
}

}  // namespace sluice::cuda
