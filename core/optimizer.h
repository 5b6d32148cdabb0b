// How parameters are updated. Formulas and defaults are PyTorch's.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <variant>

namespace sluice {

auto DecayedGradient(const auto& update, double weight_decay) {
  return weight_decay == 0 ? update.gradient : update.gradient + weight_decay * update.weight;
}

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
    auto step = DecayedGradient(update, weight_decay);
    if (momentum != 0) {
      const auto velocity = update.Assign("momentum", momentum * update.State("momentum") + step);
      step = nesterov ? step + momentum * velocity : velocity;
    }
    return update.weight - update.lr * step;
  }
};

// The mean of `gradient`, not yet corrected for its bias, and what Adam and its kin divide that by.
auto AdamMoments(const auto& rule, const auto& update, const auto& gradient) {
  update.Check("weight_decay", rule.weight_decay);
  update.Check("beta1", rule.beta1, /*below=*/1);
  update.Check("beta2", rule.beta2, /*below=*/1);
  update.Check("eps", rule.eps);
  const auto mean =
      update.Assign("exp_avg", rule.beta1 * update.State("exp_avg") + (1 - rule.beta1) * gradient);
  const auto square = update.Assign(
      "exp_avg_sq", rule.beta2 * update.State("exp_avg_sq") + (1 - rule.beta2) * gradient * gradient);
  return std::pair(mean, Sqrt(square) * (1 / Sqrt(update.BiasCorrection(rule.beta2))) + rule.eps);
}

struct Adam {
  static constexpr char kKey[] = "adam";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  auto NextWeight(const auto& update) const {
    const auto [mean, denominator] = AdamMoments(*this, update, DecayedGradient(update, weight_decay));
    return update.weight - update.lr / update.BiasCorrection(beta1) * mean / denominator;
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
    const auto [mean, denominator] = AdamMoments(*this, update, update.gradient);
    return update.weight * (1 - update.lr * weight_decay) -
           update.lr / update.BiasCorrection(beta1) * mean / denominator;
  }
};

// As timm's, which scales a step to its weight's norm only where there is decay.
struct Lamb {
  static constexpr char kKey[] = "lamb";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0.01;
  double max_grad_norm = 1;  // Of all gradients together, or 0 for no limit.

  auto NextWeight(const auto& update) const {
    update.Check("max_grad_norm", max_grad_norm);
    const auto gradient = max_grad_norm == 0
                              ? update.gradient
                              : update.gradient * (1 / Maximum(update.gradient_norm / max_grad_norm, 1));
    const auto [mean, denominator] = AdamMoments(*this, update, gradient);
    const auto plain = 1 / update.BiasCorrection(beta1) * mean / denominator;
    if (weight_decay == 0) return update.weight - update.lr * plain;
    const auto step = plain + weight_decay * update.weight;
    const auto weight_norm = Sqrt(Sum(update.weight * update.weight));
    const auto step_norm = Sqrt(Sum(step * step));
    const auto trust = Where(Less(0, Minimum(weight_norm, step_norm)), weight_norm / step_norm, 1);
    return update.weight - update.lr * trust * step;
  }
};

// For matrices alone: give the other parameters a Group. Its products have 16 bits only if the job's have.
struct Muon {
  static constexpr char kKey[] = "muon";
  enum class Adjustment : uint8_t { kOriginal, kMatchRmsAdamW };
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  double eps = 1e-7;
  int ns_steps = 5;
  Adjustment adjust_lr_fn = Adjustment::kOriginal;

  auto NextWeight(const auto& update) const {
    update.Check("weight_decay", weight_decay);
    update.Check("momentum", momentum, /*below=*/1);
    update.Check("eps", eps);
    update.Check("ns_steps", ns_steps, /*below=*/100);
    if (const size_t axes = update.weight.shape().size(); axes != 2) {
      update.Fail("muon is for matrices, but this parameter has " + std::to_string(axes) +
                  (axes == 1 ? " axis" : " axes") + "; give it a group with another optimizer");
      return update.weight;
    }
    const auto mean =
        update.Assign("momentum", momentum * update.State("momentum") + (1 - momentum) * update.gradient);
    const auto step = nesterov ? momentum * mean + (1 - momentum) * update.gradient : mean;
    const auto rows = static_cast<double>(step.dim(0));
    const auto columns = static_cast<double>(step.dim(1));
    const double gain = adjust_lr_fn == Adjustment::kOriginal
                            ? std::sqrt(std::max(1.0, rows / std::max(columns, 1.0)))
                            : 0.2 * std::sqrt(std::max(rows, columns));
    return update.weight * (1 - update.lr * weight_decay) - update.lr * gain * Orthogonalized(update, step);
  }

  // By Newton and Schulz's iteration, on the smaller of the two Gram matrices.
  auto Orthogonalized(const auto& update, auto x) const {
    const bool tall = x.dim(0) > x.dim(1);
    x = x * (1 / Maximum(Sqrt(Sum(x * x)), eps));
    for (int i = 0; i < std::min(ns_steps, 100); ++i) {
      const auto gram = tall ? update.Product(x, x, true, false) : update.Product(x, x, false, true);
      const auto change = -4.7750 * gram + 2.0315 * update.Product(gram, gram);
      x = 3.4445 * x + (tall ? update.Product(x, change) : update.Product(change, x));
    }
    return x;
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
    const auto gradient = DecayedGradient(update, weight_decay);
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

using StockOptimizers = std::tuple<Sgd, Adam, AdamW, RmsProp, Lamb, Muon>;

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

// A straight line, from `lr` at t = warmup_steps to `min_lr` at t = total_steps and after.
struct LinearSchedule {
  int64_t total_steps = 0;
  int64_t warmup_steps = 0;
  double min_lr = 0;
};

// The caller gives each training step its factor, as an f32 scalar input of this name. With an `lr` of 1,
// that is the rate itself.
struct GivenSchedule {
  std::string input;
};

using Schedule =
    std::variant<ConstantSchedule, CosineSchedule, StepSchedule, WsdSchedule, LinearSchedule, GivenSchedule>;

}  // namespace sluice
