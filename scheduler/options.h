// What the compiler is told besides the graph.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend/mesh.h"
#include "core/backend/target.h"
#include "core/optimizer.h"
#include "core/parallel.h"

namespace sluice {

// The output that training adds.
inline constexpr std::string_view kLearningRateOutput = "lr";

struct Training {
  std::string loss;  // The name of an output.
  Optimizer optimizer;
  Schedule schedule;
  std::optional<double> max_gradient_norm;
  std::vector<std::string> frozen;  // Shell patterns over parameter names.
};

// A Parallel with all its choices made.
struct Strategy {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int micro_batches = 1;
  Shard shard = Shard::kNone;
  bool recompute = false;

  int ranks() const { return data * tensor * pipeline; }
  Mesh mesh() const { return Mesh::Of(micro_batches, pipeline, data, tensor); }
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
