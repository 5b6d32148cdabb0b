// What the compiler is told besides the graph.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend/mesh.h"
#include "core/backend/target.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "core/graph/op.h"
#include "core/optimizer.h"
#include "core/parallel.h"

namespace sluice {

// The outputs that training adds.
inline constexpr std::string_view kLearningRateOutput = "lr";
inline constexpr std::string_view kGradientNormOutput = "grad_norm";
inline constexpr std::string_view kGradientOutputs = "gradient/";  // Before a parameter's name.

// For each parameter that is not frozen, in the order of their names: its gradient's sum of squares.
inline constexpr char kGradientSquaresOutput[] = "optimizer/gradient_squares";

// What an optimizer's rule reads and writes for one weight. As Update in job/optimizer.h.
struct RuleOperands {
  ValueId weight = kNoValue;
  ValueId gradient = kNoValue;
  ValueId lr = kNoValue;
  ValueId updates = kNoValue;
  ValueId gradient_norm = kNoValue;
  DType product_type = DType::kF32;
  std::function<ValueId(std::string_view name)> state;
  std::function<void(std::string_view name, ValueId next)> assign;
};

struct ParameterGroup {
  std::vector<std::string> patterns;
  double lr = 0;
  std::optional<Schedule> schedule;  // By default, that of the parameters in no group.
  // Adds the nodes that give the next weight.
  std::function<ValueId(Graph&, const RuleOperands&)> rule;
};

struct Training {
  std::string loss;     // The name of an output.
  ParameterGroup rest;  // For the parameters that none of the groups matches.
  std::vector<ParameterGroup> groups;
  std::optional<double> max_gradient_norm;
  std::optional<double> average;  // Its decay.
  bool reports_norm = false;
  bool reports_squares = false;
  // Shell patterns over parameter names.
  std::vector<std::string> frozen;
  std::vector<std::string> trainable;          // If there are any, all others are frozen.
  std::vector<std::string> reported;           // Their gradients are outputs.
  std::string state_prefix{kOptimizerPrefix};  // Each of a job's optimizers has its own.

  // The inputs of its GivenSchedules.
  std::set<std::string> GivenRates() const {
    std::set<std::string> inputs;
    const auto add = [&](const ParameterGroup& group) {
      if (const auto* given = group.schedule ? std::get_if<GivenSchedule>(&*group.schedule) : nullptr)
        inputs.insert(given->input);
    };
    add(rest);
    std::ranges::for_each(groups, add);
    return inputs;
  }
  bool Freezes(const std::string& name) const {
    return AnyMatches(frozen, name) || (!trainable.empty() && !AnyMatches(trainable, name));
  }
};

// Refuses a number that is not in [least, below).
inline absl::Status CheckSetting(std::string_view name, double value, double least, double below = HUGE_VAL) {
  if (value >= least && value < below) return absl::OkStatus();
  const bool bounded = std::isfinite(below);
  return Invalid(name, " is ", value, ", but must be ", bounded || std::isfinite(value) ? "" : "finite and ",
                 "at least ", least, bounded ? absl::StrCat(" and below ", below) : "");
}

// A Parallel with all its choices made.
struct Strategy {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int micro_batches = 1;
  Shard shard = Shard::kNone;
  bool recompute = false;
  int expert = 1;  // A factor of `data`.
  int context = 1;
  int interleave = 1;
  bool fixed_shares = false;  // There are `data` times `micro_batches` of them.

  int ranks() const { return data * context * tensor * pipeline; }
  Parts BatchNormGroups(bool synchronized) const {
    if (fixed_shares) return {micro_batches * data};
    return synchronized ? Parts{micro_batches} : Parts{micro_batches, data / expert, expert};
  }
  int stages() const { return pipeline * interleave; }
  Mesh mesh() const {
    return Mesh::Of(
        {micro_batches, pipeline, data / expert, tensor, expert, context, interleave, fixed_shares});
  }
  bool operator==(const Strategy&) const = default;
};

struct CompileOptions {
  const Target* target = nullptr;
  Rates rates;  // The same on all ranks.
  Strategy strategy;
  Precision precision = Precision::kF32;
  GradientTraffic gradient_traffic = GradientTraffic::kF32;
  bool deterministic = false;
  std::optional<Training> training;
  std::set<std::string, std::less<>> disabled_passes;
  // If set, gets the result of each pass as text.
  std::function<absl::Status(std::string_view pass, const std::string& text)> dump;
};

// A variable has one home and one layout in all of a job's plans: the first plan that uses it chooses.
struct Home {
  Sharding sharding;
  int stage = 0;  // Or kEveryStage.
};
using VariableHomes = std::map<std::string, Home>;
using VariableLayouts = std::map<std::string, Layout>;

}  // namespace sluice
