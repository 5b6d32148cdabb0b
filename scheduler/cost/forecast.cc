#include "scheduler/cost/forecast.h"

#include <algorithm>
#include <map>
#include <set>

#include "scheduler/cost/report.h"

namespace sluice {
namespace {

using plan::Buffer;

struct Change {
  double time = 0;
  bool taken = false;
  int64_t offset = 0;
  int64_t bytes = 0;

  auto operator<=>(const Change&) const = default;
};

// A buffer is in use from the start of its writer to the end of its last reader.
std::vector<Change> ChangesOf(const Plan& plan, const std::vector<Forecast::Run>& runs) {
  std::map<int, std::pair<double, double>> lives;
  for (const Forecast::Run& run : runs) {
    const auto use = [&](int buffer) {
      auto& [begin, end] = lives.try_emplace(buffer, run.begin, run.end).first->second;
      end = std::max(end, run.end);
    };
    for (const plan::Operand& input : run.instruction->inputs()) use(input.buffer());
    for (const plan::Operand& output : run.instruction->outputs()) use(output.buffer());
    if (run.instruction->has_workspace()) use(run.instruction->workspace());
  }
  std::vector<Change> changes;
  for (const auto& [index, life] : lives) {
    const Buffer& buffer = plan.buffers(index);
    if (buffer.space() != Buffer::ARENA) continue;
    if (buffer.copies() > 1) {  // The steps before and after have the other copies.
      changes.push_back({0, true, buffer.offset(), buffer.copies() * buffer.bytes()});
    } else if (life.first < life.second) {
      changes.push_back({life.first, true, buffer.offset(), buffer.bytes()});
      changes.push_back({life.second, false, buffer.offset(), buffer.bytes()});
    }
  }
  std::ranges::sort(changes);
  return changes;
}

std::vector<Forecast::Level> LevelsOf(const std::vector<Change>& changes) {
  // What is computed in place shares an offset with its input, and counts once.
  std::map<int64_t, std::multiset<int64_t>> sizes_at;
  const auto largest = [](const std::multiset<int64_t>& sizes) {
    return sizes.empty() ? 0 : *sizes.rbegin();
  };
  std::vector<Forecast::Level> levels(1);
  for (const Change& change : changes) {
    if (change.time > levels.back().time) levels.push_back({change.time, levels.back().bytes});
    std::multiset<int64_t>& sizes = sizes_at[change.offset];
    levels.back().bytes -= largest(sizes);
    if (change.taken) {
      sizes.insert(change.bytes);
    } else {
      sizes.erase(sizes.find(change.bytes));
    }
    levels.back().bytes += largest(sizes);
  }
  return levels;
}

}  // namespace

Forecast ForecastStep(const Plan& plan, const Rates& rates, std::span<const double> starts) {
  Forecast forecast;
  for (int actor = 0; actor < std::ssize(starts); ++actor) {
    // Summed as EstimateCost does, so that the last run ends exactly where its actor does.
    double elapsed = 0;
    for (const plan::Instruction& instruction : plan.step().actors(actor).instructions()) {
      const double begin = starts[actor] + elapsed;
      elapsed += SecondsOf(plan, instruction, rates);
      forecast.runs.push_back({actor, &instruction, begin, starts[actor] + elapsed});
    }
  }
  forecast.arena = LevelsOf(ChangesOf(plan, forecast.runs));
  return forecast;
}

}  // namespace sluice
