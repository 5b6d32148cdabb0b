// What the compiler is told besides the graph.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/mesh.h"
#include "core/optimizer.h"
#include "core/target.h"

namespace sluice {

// The mesh axis over which the batch is split.
inline constexpr std::string_view kDataAxis = "data";
// The output that training adds.
inline constexpr std::string_view kLearningRateOutput = "lr";

struct Training {
  std::string loss;  // The name of an output.
  Optimizer optimizer;
  Schedule schedule;
  std::optional<double> max_gradient_norm;
  std::vector<std::string> frozen;  // Shell patterns over parameter names.
};

struct CompileOptions {
  const Target* target = nullptr;
  Mesh mesh;
  std::optional<Training> training;
  std::set<std::string, std::less<>> disabled_passes;
  // If set, gets the result of each pass as text.
  std::function<absl::Status(std::string_view pass, const std::string& text)> dump;
};

// A variable has one layout in all of a job's plans: the first plan that uses it chooses.
using VariableLayouts = std::map<std::string, Layout>;

}  // namespace sluice
