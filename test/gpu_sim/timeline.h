// A simulated stream: work that waits to run, and a vector clock that says what it is ordered after.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace sluice::gpu_sim {

struct Access {
  const void* address = nullptr;
  int64_t bytes = 0;
  bool writes = false;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(address); }
  uintptr_t end() const { return begin() + bytes; }
};

class Timeline;

struct Work {
  std::string name;
  std::vector<Access> accesses;
  // Runs the work on other streams that must come first, and says whether all of it could run. Optional.
  std::function<bool()> ready;
  std::function<void()> compute;  // Optional.
  bool collective = false;
  // A collective meets its peers anew each time that it is queued. This completes the work for that.
  // Optional.
  std::function<void(Work&, Timeline*)> queue;
  int64_t trial_microseconds = 0;  // What a library's kernel takes, if it is being tried out.
};

// For each stream, how much of its work is certainly finished.
class Clock {
 public:
  int64_t At(const Timeline* timeline) const;
  void Set(const Timeline* timeline, int64_t ticks) { ticks_[timeline] = ticks; }
  void Join(const Clock& other);

 private:
  std::map<const Timeline*, int64_t> ticks_;
};

// Its work is numbered in ticks, from 1.
class Timeline {
 public:
  Timeline(int gpu, int number) : gpu_(gpu), number_(number) {}

  int gpu() const { return gpu_; }
  std::string name() const;
  Clock& clock() { return clock_; }
  int64_t submitted() const { return submitted_; }
  int64_t finished() const { return submitted_ - static_cast<int64_t>(pending_.size()); }
  int64_t last_collective() const { return last_collective_; }
  // Whether RunTo is under way, so that the caller is something that its next work waits for.
  bool running() const { return running_; }
  // Since the last call.
  int64_t TakeTrialMicroseconds() { return std::exchange(trial_microseconds_, 0); }

  void Append(Work work);
  // Runs up to `tick`, and with that only what it needs of other streams. False if it cannot get there yet.
  bool RunTo(int64_t tick);

  // The name of some work after `tick` that touches the same bytes, if either of the two writes them.
  std::optional<std::string> ConflictAfter(int64_t tick, const Access& access) const;
  // For work that everything to come is ordered after.
  void Forget(int64_t tick);

 private:
  struct Footprint {
    int64_t tick;
    std::string name;
    std::vector<Access> accesses;
  };

  int gpu_;
  int number_;
  Clock clock_;
  int64_t submitted_ = 0;
  int64_t last_collective_ = 0;
  int64_t trial_microseconds_ = 0;
  bool running_ = false;
  std::deque<Work> pending_;
  std::deque<Footprint> footprints_;
};

}  // namespace sluice::gpu_sim
