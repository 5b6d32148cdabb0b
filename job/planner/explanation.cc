#include <algorithm>

#include "absl/strings/str_format.h"
#include "job/planner/search.h"

namespace sluice {
namespace {

constexpr size_t kRunnersUp = 5;
constexpr size_t kMostStagesShown = 32;

void AddLine(std::string& text, std::string_view heading, std::string_view body) {
  absl::StrAppendFormat(&text, "  %-12s%s\n", heading, body);
}

void AddStages(std::string& text, const Appraisal& appraisal) {
  const size_t count = appraisal.stages.size();
  for (size_t i = 0; count > 1 && i < count; ++i) {
    if (i + 1 == kMostStagesShown && i + 1 < count) AddLine(text, "...", "");
    if (i + 1 >= kMostStagesShown && i + 1 < count) continue;
    const Appraisal::Stage& stage = appraisal.stages[i];
    AddLine(text, absl::StrCat("stage ", i),
            absl::StrCat(stage.layers, stage.layers.empty() ? "" : ": ", FormatBytes(stage.memory.total()),
                         ", ", FormatMilliseconds(stage.cost.kernel_seconds), " of kernels"));
  }
}

void AddMemory(std::string& text, const MemoryNeed& memory) {
  AddLine(text, "memory", FormatBytes(memory.total()));
  const std::pair<std::string_view, int64_t> kinds[] = {{"weights", memory.variables - memory.optimizer},
                                                        {"optimizer state", memory.optimizer},
                                                        {"constants", memory.constants},
                                                        {"arena", memory.arena},
                                                        {"  gathered copies", memory.gathered},
                                                        {"saving", memory.saving}};
  for (const auto& [name, bytes] : kinds)
    AddLine(text, "", absl::StrFormat("  %-18s%10s", name, FormatBytes(bytes)));
}

void AddTraffic(std::string& text, const Strategy& strategy, const PlanCost& cost) {
  const Mesh mesh = strategy.mesh();
  if (strategy.ranks() == 1) return;
  AddLine(text, "traffic", "sent in a step, and the time on the links");
  for (const size_t axis : {kDataAxis, kExpertAxis, kContextAxis, kTensorAxis, kStageAxis}) {
    if (mesh.size(axis) == 1) continue;
    AddLine(text, "",
            absl::StrFormat("  %-18s%10s  %s", mesh.axes()[axis].name,
                            FormatBytes(static_cast<int64_t>(cost.sent_bytes[axis])),
                            FormatMilliseconds(cost.link_seconds[axis])));
  }
}

void AddSlowProducts(std::string& text, const Appraisal& appraisal) {
  constexpr size_t kMostShown = 8;
  size_t count = 0;
  for (const Appraisal::Stage& stage : appraisal.stages) {
    for (const std::string& product : stage.without_tensor_cores) {
      if (count++ < kMostShown) AddLine(text, "", "no tensor cores for " + product);
    }
  }
  if (count > kMostShown)
    AddLine(text, "", absl::StrCat("nor for ", count - kMostShown, " more kinds of product"));
}

void AddRunnersUp(std::string& text, const Ranking& ranking) {
  const std::vector<Ranking::Entry>& entries = ranking.entries;
  if (entries.size() < 2) return;
  const auto add = [&](const Ranking::Entry& entry) {
    absl::StrAppendFormat(&text, "  %12s %10s  %s%s\n", FormatMilliseconds(entry.seconds),
                          FormatBytes(entry.peak_bytes), ToString(entry.strategy),
                          entry.fits.ok() ? "" : " does not fit");
  };
  text += "The runners-up:\n";
  const size_t shown = std::min(entries.size(), kRunnersUp + 1);
  for (size_t i = 1; i < shown; ++i) add(entries[i]);
  // What more memory would buy.
  const auto fastest = std::ranges::min_element(entries, {}, &Ranking::Entry::seconds);
  if (!fastest->fits.ok() && fastest >= entries.begin() + static_cast<int64_t>(shown)) add(*fastest);
}

}  // namespace

std::string FormatMilliseconds(double seconds) {
  return absl::StrFormat("%.*f ms", seconds < 0.01 ? 3 : 1, 1e3 * seconds);
}

std::string Explain(const Appraisal& appraisal, const Ranking& ranking, const Rates& rates) {
  const Strategy& strategy = appraisal.strategy;
  const Appraisal::Stage& largest = appraisal.largest();
  std::string text;
  AddLine(text, "layout", ToString(strategy));
  AddLine(text, "ranks",
          absl::StrCat(RanksInWords(strategy, " x "), ", ",
                       strategy.ranks() <= rates.ranks_per_host
                           ? "on one host"
                           : absl::StrCat(rates.ranks_per_host, " to a host")));
  AddStages(text, appraisal);
  AddLine(text, "a step", absl::StrCat("about ", FormatMilliseconds(appraisal.time.seconds)));
  if (appraisal.compiled_micro_batches < strategy.micro_batches)
    AddLine(text, "",
            absl::StrCat("extrapolated from plans of 2 and ", appraisal.compiled_micro_batches,
                         " micro-batches"));
  if (strategy.pipeline > 1) {
    AddLine(text, "bubble",
            absl::StrFormat("%.1f%% of it, in which the busiest stage waits for the others",
                            100 * appraisal.time.bubble));
  }
  absl::StrAppend(
      &text, "On the largest rank",
      strategy.pipeline > 1 ? absl::StrCat(", of stage ", &largest - appraisal.stages.data()) : "", ":\n");
  AddMemory(text, largest.memory);
  AddLine(text, "work",
          absl::StrCat("actors ", largest.cost.actors, ", kernels ", largest.cost.kernels, " (",
                       FormatMilliseconds(largest.cost.kernel_seconds), "), collectives ",
                       largest.cost.collectives));
  AddLine(text, "", FormatBytes(largest.cost.moved_bytes) + " of operands");
  AddSlowProducts(text, appraisal);
  AddTraffic(text, strategy, largest.cost);
  AddRunnersUp(text, ranking);
  return text;
}

}  // namespace sluice
