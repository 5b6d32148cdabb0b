// How all ranks of a run stop or pause at the same point, when any one of them is told to.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "job/cluster.h"

namespace sluice {

// While one lives, a signal that would end any one rank makes all ranks of a run save the same step and stop.
class SavingOnSignals {
 public:
  SavingOnSignals();
  SavingOnSignals(const SavingOnSignals&) = delete;
  SavingOnSignals& operator=(const SavingOnSignals&) = delete;
  ~SavingOnSignals();
};

// A gate in front of each step, of training or of evaluation. To stop or pause, the ranks close their gates,
// tell each other how many steps they have begun, and all go on to the greatest number. A thread does the
// talking, since the caller may be blocked in a step that needs a rank which waits at its gate.
class Interruption {
 public:
  // Every rank makes one.
  explicit Interruption(Cluster cluster);
  ~Interruption();

  enum class Verdict : uint8_t {
    kGo,     // The next step may begin.
    kPause,  // Every rank hears this before the same step, and then asks again.
    kStop,   // For good.
  };
  Verdict Begin();
  // Soon makes all ranks pause, once.
  void RequestPause();
  // Stops the ranks as a signal does. From any thread.
  void Request();
  // After the last step. Gives the signal that any rank got, or 0.
  absl::StatusOr<int> Finish();

 private:
  void Talk();
  void Meet(std::unique_lock<std::mutex>& lock);
  bool IsWanted() const;

  Cluster cluster_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool wants_stop_ = false;
  bool wants_pause_ = false;
  bool meeting_ = false;
  int64_t begun_ = 0;
  std::deque<int64_t> pauses_;  // After so many steps.
  std::optional<int64_t> limit_;
  int signal_ = 0;
  absl::Status status_;
  std::thread thread_;
};

// Gives every rank what rank 0 passed.
absl::StatusOr<bool> LeaderSays(const Cluster& cluster, bool answer);

}  // namespace sluice
