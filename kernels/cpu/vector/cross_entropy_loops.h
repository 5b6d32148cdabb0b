// The inner loops of cross-entropy, each over a run of logits.
#pragma once

#include <cstdint>

namespace sluice::cpu {

// A run of at most this many stays in the first cache from one loop to the next.
inline constexpr int64_t kLogitsPerRun = 2048;

struct CrossEntropyLoops {
  // Passes over NaN.
  float (*greatest)(const float* x, int64_t count);
  // The sum of exp(x - top). Meanwhile it fetches the next run.
  float (*sum_exp)(const float* x, int64_t count, float top);
  // y = scale * exp(x - top). y may be x.
  void (*scaled_exp)(const float* x, int64_t count, float top, float scale, float* y);
};

}  // namespace sluice::cpu
