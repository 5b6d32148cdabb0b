// How parameters are updated. Formulas and defaults are PyTorch's.
#pragma once

#include <cstdint>
#include <tuple>
#include <variant>

namespace sluice {

// Each `NextWeight` takes the Update of job/optimizer.h, and is written with the ops of job/ops.h. `kKey` and
// the settings' names are those of job files.
struct Sgd {
  static constexpr char kKey[] = "sgd";
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;

  auto NextWeight(const auto& update) const {
    update.Check("weight_decay", weight_decay);
    update.Check("momentum", momentum);
    if (nesterov && momentum == 0) update.Fail("nesterov needs a momentum above 0");
    auto step = weight_decay == 0 ? update.gradient : update.gradient + weight_decay * update.weight;
    if (momentum != 0) {
      const auto velocity = update.Assign("momentum", momentum * update.State("momentum") + step);
      step = nesterov ? step + momentum * velocity : velocity;
    }
    return update.weight - update.lr * step;
  }
};

struct AdamW {
  static constexpr char kKey[] = "adamw";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  auto NextWeight(const auto& update) const {
    update.Check("weight_decay", weight_decay);
    update.Check("beta1", beta1, /*below=*/1);
    update.Check("beta2", beta2, /*below=*/1);
    update.Check("eps", eps);
    const auto gradient = update.gradient;
    const auto mean = update.Assign("exp_avg", beta1 * update.State("exp_avg") + (1 - beta1) * gradient);
    const auto square =
        update.Assign("exp_avg_sq", beta2 * update.State("exp_avg_sq") + (1 - beta2) * gradient * gradient);
    const auto denominator = Sqrt(square) * (1 / Sqrt(update.BiasCorrection(beta2))) + eps;
    return update.weight * (1 - update.lr * weight_decay) -
           update.lr / update.BiasCorrection(beta1) * mean / denominator;
  }
};

struct RmsProp {
  static constexpr char kKey[] = "rmsprop";
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;

  auto NextWeight(const auto& update) const {
    update.Check("alpha", alpha, /*below=*/1);
    update.Check("eps", eps);
    update.Check("weight_decay", weight_decay);
    update.Check("momentum", momentum);
    const auto gradient =
        weight_decay == 0 ? update.gradient : update.gradient + weight_decay * update.weight;
    auto variance =
        update.Assign("square_avg", alpha * update.State("square_avg") + (1 - alpha) * gradient * gradient);
    if (centered) {
      const auto mean = update.Assign("grad_avg", alpha * update.State("grad_avg") + (1 - alpha) * gradient);
      // Rounding can take the difference below 0.
      variance = Maximum(variance - mean * mean, 0);
    }
    auto step = gradient / (Sqrt(variance) + eps);
    if (momentum != 0) step = update.Assign("momentum", momentum * update.State("momentum") + step);
    return update.weight - update.lr * step;
  }
};

using StockOptimizers = std::tuple<Sgd, AdamW, RmsProp>;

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

// Warm-up, stable, decay: a straight line from `lr` at t = total_steps - decay_steps to `min_lr` at t =
// total_steps and after.
struct WsdSchedule {
  int64_t total_steps = 0;
  int64_t decay_steps = 0;
  int64_t warmup_steps = 0;
  double min_lr = 0;
};

using Schedule = std::variant<ConstantSchedule, CosineSchedule, StepSchedule, WsdSchedule>;

}  // namespace sluice
