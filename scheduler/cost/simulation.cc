// The ranks of one stage run alike, so only stages make each other wait.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "scheduler/cost/report.h"

namespace sluice {
namespace {

using Task = PlanCost::Task;

// A rank's lanes, which take its tasks in the plan's order.
class Timeline {
 public:
  explicit Timeline(const PlanCost& cost) : tasks_(cost.tasks) {}

  bool done() const { return finish_.size() == tasks_.size(); }
  const Task& next() const { return tasks_[finish_.size()]; }
  double end() const { return std::ranges::max(lane_free_); }
  const std::vector<double>& starts() const { return starts_; }

  // When the next task could start, if its peers were there.
  double Ready() const {
    double time = lane_free_[next().lane];
    for (const int producer : next().producers) time = std::max(time, finish_[producer]);
    return time;
  }

  void Run(double start) {
    const Task& task = next();
    lane_free_[plan::COMPUTE] += task.core_seconds;
    starts_.push_back(start);
    finish_.push_back(lane_free_[task.lane] = start + task.seconds);
  }

 private:
  const std::vector<Task>& tasks_;
  std::array<double, plan::Lane_ARRAYSIZE> lane_free_{};
  std::vector<double> starts_;
  std::vector<double> finish_;
};

// A message moves once both its send and its receive are issued.
class Meetings {
 public:
  void Issue(int64_t stage, const Task& task, double time) {
    for (const int64_t to : task.to) channels_[{stage, to}].sends.push_back(time);
    for (const int64_t from : task.from) channels_[{from, stage}].receives.push_back(time);
  }

  // For the task that `stage` issued last: when the last of its peers came, if all have.
  std::optional<double> Start(int64_t stage, const Task& task, double time) {
    const auto meet = [&](const std::vector<double>& own, const std::vector<double>& peer) {
      if (peer.size() < own.size()) return false;
      time = std::max(time, peer[own.size() - 1]);
      return true;
    };
    for (const int64_t to : task.to) {
      if (const Channel& out = channels_[{stage, to}]; !meet(out.sends, out.receives)) return std::nullopt;
    }
    for (const int64_t from : task.from) {
      if (const Channel& in = channels_[{from, stage}]; !meet(in.receives, in.sends)) return std::nullopt;
    }
    return time;
  }

 private:
  struct Channel {
    std::vector<double> sends;
    std::vector<double> receives;
  };

  std::map<std::pair<int64_t, int64_t>, Channel> channels_;
};

// Plans that deadlock, which the checker refuses, get no further than that.
std::vector<Timeline> RunSideBySide(std::span<const PlanCost> stages) {
  std::vector<Timeline> timelines(stages.begin(), stages.end());
  std::vector<bool> waiting(stages.size());
  Meetings meetings;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int64_t stage = 0; stage < std::ssize(stages); ++stage) {
      Timeline& timeline = timelines[stage];
      while (!timeline.done()) {
        if (!waiting[stage]) {
          meetings.Issue(stage, timeline.next(), timeline.Ready());
          moved = true;
        }
        const std::optional<double> start = meetings.Start(stage, timeline.next(), timeline.Ready());
        waiting[stage] = !start;
        if (!start) break;
        timeline.Run(*start);
      }
    }
  }
  return timelines;
}

}  // namespace

double SecondsAlone(const PlanCost& stage) {
  Timeline timeline(stage);
  while (!timeline.done()) timeline.Run(timeline.Ready());
  return timeline.end();
}

StepTime SimulateStep(std::span<const PlanCost> stages) {
  double busiest = 0;
  for (const PlanCost& stage : stages) busiest = std::max(busiest, SecondsAlone(stage));
  StepTime time{.seconds = busiest};
  time.starts.reserve(stages.size());
  for (const Timeline& timeline : RunSideBySide(stages)) {
    time.seconds = std::max(time.seconds, timeline.end());
    time.starts.push_back(timeline.starts());
  }
  if (time.seconds > 0) time.bubble = 1 - busiest / time.seconds;
  return time;
}

}  // namespace sluice
