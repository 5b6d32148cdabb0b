// How parameters are updated. Formulas and defaults are PyTorch's.
#pragma once

#include <cstdint>
#include <variant>

namespace sluice {

struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

using Optimizer = std::variant<Sgd, AdamW>;

// A schedule scales `lr` by a function of t, the number of updates already made. During warm-up, while
// t < warmup_steps, the factor is (t + 1) / warmup_steps.
struct ConstantSchedule {
  int64_t warmup_steps = 0;
};

// Half a cosine, from `lr` at t = warmup_steps to `min_lr` at t = total_steps and after.
struct CosineSchedule {
  int64_t total_steps = 0;
  int64_t warmup_steps = 0;
  double min_lr = 0;
};

// After warm-up the factor is gamma ^ floor(t / step_size).
struct StepSchedule {
  int64_t step_size = 0;
  double gamma = 0.1;
  int64_t warmup_steps = 0;
};

using Schedule = std::variant<ConstantSchedule, CosineSchedule, StepSchedule>;

}  // namespace sluice
