#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// This node's ranks of one attempt at a job, as children of this process. While it exists, signals wait for
// Supervise.
class RankProcesses {
 public:
  struct Outcome {
    int exit_status;
    bool worth_restarting;
  };

  // The arguments are those of LaunchOptions.
  RankProcesses(std::chrono::seconds shutdown_timeout, bool usr1_stops);
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  // Kills any that still run.
  ~RankProcesses();

  // Starts a rank with `variables` added to its environment. It inherits `fd`, unless that is -1.
  absl::Status Start(int rank, const std::vector<std::string>& command,
                     const std::map<std::string, std::string>& variables, int fd);

  // Returns once all ranks have ended.
  Outcome Supervise();

 private:
  using Clock = std::chrono::steady_clock;

  struct Rank {
    int number;
    pid_t pid;
    bool running = true;
    bool suspended = false;
  };

  static void Report(const Rank& rank, const std::string& what);

  void SignalAll(int signal);
  void OnSignal(const siginfo_t& info);
  void AdoptOrphans(int number);
  void Reap();
  void OnExit(const Rank& rank, int wait_status);
  void EscalateWithin(Clock::duration grace);
  void AwaitSave();
  void Escalate();

  const std::chrono::seconds shutdown_timeout_;
  const bool usr1_stops_;
  sigset_t awaited_{};
  sigset_t original_mask_{};
  struct sigaction original_child_action_{};
  sighandler_t original_pipe_handler_ = SIG_DFL;
  sigset_t passed_on_{};            // A rank that dies of one of these is no news.
  std::list<Rank> ranks_;           // Orphans join it while it is walked.
  std::set<pid_t> known_children_;  // The ranks, and any from before, such as a shell's `>(tee)`.

  Outcome outcome_ = {0, false};  // Of the most telling end so far.
  const Rank* telling_rank_ = nullptr;
  int interruption_ = 0;  // The signal that told the launcher to stop.
  Clock::time_point interrupted_at_;
  std::optional<Clock::time_point> save_by_;
  std::optional<Clock::time_point> escalate_at_;
  int next_signal_ = SIGTERM;
  bool escalated_ = false;
  bool adopted_ = false;
};

}  // namespace sluice
