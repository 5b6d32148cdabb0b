// Tells a wait for other ranks when to give up.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/backend/communicator.h"
#include "core/base/status.h"

namespace sluice {

using Seconds = std::chrono::duration<double>;

// Counts only the time in which this process ran, so that a job may be suspended and continued as a whole.
class RunningTime {
 public:
  // The time since the first reading. A longer gap between two than `longest_gap` counts as just that.
  Seconds Read(Seconds longest_gap = Seconds(0.25)) {
    const auto now = std::chrono::steady_clock::now();
    if (std::exchange(started_, true)) total_ += std::min<Seconds>(now - last_, longest_gap);
    last_ = now;
    return total_;
  }

 private:
  bool started_ = false;
  std::chrono::steady_clock::time_point last_;
  Seconds total_{0};
};

// Fails the job, and returns whichever failure came first.
inline absl::Status FailJob(Peers& peers, const absl::Status& status) {
  peers.Fail(status);
  return peers.status();
}

inline absl::Status LeftEarly(int departed, int waiting) {
  return Failed("rank ", departed, " finished while rank ", waiting,
                " still waited for it; all ranks must make the same calls in the same order");
}

// Serves one wait in a collective, which calls Check again and again for each rank that it still needs.
class PeerWatch {
 public:
  explicit PeerWatch(Peers& peers) : peers_(&peers) {}

  // The job's failure. Fails the job if the wait goes on long after `rank` has left.
  absl::Status Check(int rank) {
    if (!peers_->HasLeft(rank) || since_departure_.Read() < kGrace) return peers_->status();
    return FailJob(*peers_, LeftEarly(rank, peers_->rank()));
  }

 private:
  // A rank's goodbye may overtake the last data that it sent.
  static constexpr Seconds kGrace{3};

  Peers* peers_;
  RunningTime since_departure_;
};

}  // namespace sluice
