#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// The ranks of one job, as children of this process. While it exists, signals wait for Supervise.
class RankProcesses {
 public:
  RankProcesses();
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  // Kills any that still run.
  ~RankProcesses();

  // Starts the next rank with `variables` added to its environment. It inherits `fd`, unless that is -1.
  absl::Status Start(const std::vector<std::string>& command,
                     const std::map<std::string, std::string>& variables, int fd);

  // Returns the job's exit status, once all ranks have ended.
  int Supervise();

 private:
  using Clock = std::chrono::steady_clock;

  struct Rank {
    pid_t pid;
    bool running = true;
  };

  void SignalAll(int signal);
  void OnSignal(const siginfo_t& info);
  void Reap();
  void OnExit(size_t rank, int wait_status);
  void Escalate();

  sigset_t awaited_{};
  sigset_t original_mask_{};
  struct sigaction original_child_action_{};
  sigset_t sent_{};  // A rank that dies of one of these is no news.
  std::vector<Rank> ranks_;

  int exit_status_ = 0;  // Of the most telling failure so far.
  size_t failed_rank_ = 0;
  int interruption_ = 0;  // The signal that told the launcher to stop.
  std::optional<Clock::time_point> escalate_at_;
  int next_signal_ = SIGTERM;
};

}  // namespace sluice
