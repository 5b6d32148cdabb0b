#include "test/gpu_sim/timeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace sluice::gpu_sim {

int64_t Clock::At(const Timeline* timeline) const {
  const auto found = ticks_.find(timeline);
  return found == ticks_.end() ? 0 : found->second;
}

void Clock::Join(const Clock& other) {
  for (const auto& [timeline, ticks] : other.ticks_) Set(timeline, std::max(ticks, At(timeline)));
}

std::string Timeline::name() const { return absl::StrCat("stream ", number_, " of GPU ", gpu_); }

void Timeline::Append(Work work) {
  clock_.Set(this, ++submitted_);
  if (work.collective) last_collective_ = submitted_;
  trial_microseconds_ += work.trial_microseconds;
  footprints_.push_back({submitted_, work.name, work.accesses});
  pending_.push_back(std::move(work));
}

bool Timeline::RunTo(int64_t tick) {
  // Work that needs later work of its own stream is deadlocked.
  if (running_) return finished() >= tick;
  running_ = true;
  while (finished() < tick) {
    const Work& next = pending_.front();
    if (next.ready && !next.ready()) break;
    if (next.compute) next.compute();
    pending_.pop_front();
  }
  running_ = false;
  return finished() >= tick;
}

std::optional<std::string> Timeline::ConflictAfter(int64_t tick, const Access& access) const {
  for (auto work = footprints_.rbegin(); work != footprints_.rend() && work->tick > tick; ++work) {
    for (const Access& other : work->accesses) {
      const bool overlap = std::max(access.begin(), other.begin()) < std::min(access.end(), other.end());
      if (overlap && (access.writes || other.writes)) return work->name;
    }
  }
  return std::nullopt;
}

void Timeline::Forget(int64_t tick) {
  while (!footprints_.empty() && footprints_.front().tick <= tick) footprints_.pop_front();
}

}  // namespace sluice::gpu_sim
