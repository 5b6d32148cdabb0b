// A step's time and memory, by layer.
#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/names.h"
#include "job/observe/figures.h"
#include "job/observe/html.h"

namespace sluice {
namespace {

struct LayerCost {
  std::string name;
  double forward = 0;
  double backward = 0;
  double other = 0;  // Updates and communication.
  int64_t weight_bytes = 0;
  int64_t kept_bytes = 0;
};

// A scope, or a weight's name, up to its first number, or else its first part. An exported
// "/layer1/layer1.0/conv1" gives "layer1.0" too.
std::string LayerOf(std::string_view scope) {
  std::vector<std::string_view> parts =
      absl::StrSplit(scope.substr(0, scope.find('(')), absl::ByAnyChar("./ "), absl::SkipEmpty());
  parts.erase(std::ranges::unique(parts).begin(), parts.end());
  const auto number = std::ranges::find_if(
      parts, [](std::string_view part) { return std::ranges::all_of(part, absl::ascii_isdigit); });
  if (parts.empty()) return "(the rest)";
  return absl::StrJoin(parts.begin(), (number == parts.end() ? parts.begin() : number) + 1, ".");
}

// In the order in which they first run.
std::vector<LayerCost> LayerCosts(const StageView& view) {
  const Plan& plan = view.stage.plan;
  std::vector<LayerCost> costs;
  std::map<std::string, size_t> places;
  const auto cost_of = [&](std::string_view scope) -> LayerCost& {
    const auto [place, is_new] = places.try_emplace(LayerOf(scope), costs.size());
    return is_new ? costs.emplace_back(place->first) : costs[place->second];
  };
  std::map<int, std::string_view> makers;  // Of the forward pass's buffers that are not yet counted.
  for (const Forecast::Run& run : view.forecast.runs) {
    const plan::Instruction& instruction = *run.instruction;
    if (instruction.kind() == plan::Instruction::LOAD || instruction.kind() == plan::Instruction::CONSUME)
      continue;
    const bool computes = instruction.kind() == plan::Instruction::KERNEL;
    const bool forward = computes && instruction.role() == plan::Instruction::FORWARD;
    const bool backward = computes && instruction.role() == plan::Instruction::BACKWARD;
    LayerCost& cost = cost_of(instruction.origin());
    (forward ? cost.forward : backward ? cost.backward : cost.other) += run.end - run.begin;
    for (const plan::Operand& output : instruction.outputs()) {
      if (forward) makers[output.buffer()] = instruction.origin();
    }
    for (const plan::Operand& input : instruction.inputs()) {
      if (backward && makers.contains(input.buffer()))
        cost_of(makers.extract(input.buffer()).mapped()).kept_bytes += plan.buffers(input.buffer()).bytes();
    }
  }
  for (const plan::Variable& variable : plan.variables()) {
    const std::string_view name = variable.name();
    if (name.starts_with(kOptimizerPrefix) && std::ranges::count(name, '/') < 2) continue;  // A counter.
    cost_of(name.starts_with(kOptimizerPrefix) ? name.substr(name.rfind('/') + 1) : name).weight_bytes +=
        TypeOf(variable.before()).bytes();
  }
  return costs;
}

}  // namespace

std::string LayerTable(std::span<const StageView> stages) {
  constexpr size_t kMostRows = 400;
  std::string html =
      "<table><tr><th>Layer</th><th>Forward, ms</th><th>Backward, ms</th><th>Other, ms</th><th>Weights and "
      "their state</th><th>Kept for backward</th></tr>\n";
  for (const StageView& view : stages) {
    const std::vector<LayerCost> costs = LayerCosts(view);
    if (!view.name.empty()) absl::StrAppend(&html, "<tr><th>", view.name, "</th></tr>\n");
    for (const LayerCost& cost : std::span(costs).first(std::min(costs.size(), kMostRows))) {
      absl::StrAppendFormat(
          &html, "<tr><td>%s</td><td>%.3f</td><td>%.3f</td><td>%.3f</td><td>%s</td><td>%s</td></tr>\n",
          EscapeHtml(cost.name), 1e3 * cost.forward, 1e3 * cost.backward, 1e3 * cost.other,
          FormatBytes(cost.weight_bytes), FormatBytes(cost.kept_bytes));
    }
    if (costs.size() > kMostRows)
      absl::StrAppend(&html, "<tr><td>and ", costs.size() - kMostRows, " more</td></tr>\n");
  }
  return html + "</table>\n";
}

}  // namespace sluice
