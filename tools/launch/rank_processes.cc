#include "tools/launch/rank_processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/status.h"

namespace sluice {
namespace {

// Ranks learn of a failure within milliseconds, and then need to finish a kernel and print the cause.
constexpr auto kGraceBeforeTerm = std::chrono::seconds(3);
constexpr auto kGraceBeforeKill = std::chrono::seconds(3);

constexpr int kExitFailed = 1;
constexpr int kExitInvalid = 2;
constexpr int kExitSignalBase = 128;

constexpr std::array kStopSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

std::string SignalName(int signal) {
  constexpr std::array<std::pair<int, const char*>, 16> kNames = {{
      {SIGHUP, "SIGHUP"},
      {SIGINT, "SIGINT"},
      {SIGQUIT, "SIGQUIT"},
      {SIGILL, "SIGILL"},
      {SIGTRAP, "SIGTRAP"},
      {SIGABRT, "SIGABRT"},
      {SIGBUS, "SIGBUS"},
      {SIGFPE, "SIGFPE"},
      {SIGKILL, "SIGKILL"},
      {SIGUSR1, "SIGUSR1"},
      {SIGSEGV, "SIGSEGV"},
      {SIGUSR2, "SIGUSR2"},
      {SIGPIPE, "SIGPIPE"},
      {SIGTERM, "SIGTERM"},
      {SIGXCPU, "SIGXCPU"},
      {SIGXFSZ, "SIGXFSZ"},
  }};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return name;
  }
  return absl::StrCat("signal ", signal);
}

void Report(size_t rank, pid_t pid, const std::string& what) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::fprintf(stderr, "sluice: rank %zu (pid %d on %s) %s\n", rank, pid, host.data(), what.c_str());
}

// A rank that fails makes the others exit with 1, and sometimes sooner than itself.
bool MoreTelling(int exit_status, int than) {
  return than == 0 || (than == kExitFailed && exit_status != kExitFailed);
}

}  // namespace

RankProcesses::RankProcesses() {
  sigemptyset(&sent_);
  sigemptyset(&awaited_);
  for (const int signal : kStopSignals) sigaddset(&awaited_, signal);
  for (const int signal : {SIGUSR1, SIGUSR2}) sigaddset(&awaited_, signal);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) sigdelset(&awaited_, SIGHUP);  // Under nohup.
  // Were it ignored, the ranks' exit statuses would be lost.
  const struct sigaction default_action{};
  sigaction(SIGCHLD, &default_action, &original_child_action_);
  sigaddset(&awaited_, SIGCHLD);
  sigprocmask(SIG_BLOCK, &awaited_, &original_mask_);
}

RankProcesses::~RankProcesses() {
  SignalAll(SIGKILL);
  for (const Rank& rank : ranks_) {
    if (rank.running) waitpid(rank.pid, nullptr, 0);
  }
  sigaction(SIGCHLD, &original_child_action_, nullptr);
  sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
}

absl::Status RankProcesses::Start(const std::vector<std::string>& command,
                                  const std::map<std::string, std::string>& variables, int fd) {
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  // Closed by a successful exec; otherwise it carries the reason.
  std::array<int, 2> exec_error{};
  if (pipe2(exec_error.data(), O_CLOEXEC) != 0) return Failed("cannot create a pipe: ", std::strerror(errno));

  const pid_t launcher = getpid();
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) _exit(kExitFailed);
    std::signal(SIGINT, SIG_DFL);  // A script's background commands start with it ignored.
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    if (fd >= 0) fcntl(fd, F_SETFD, 0);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), /*replace=*/1);
    execvp(arguments[0], arguments.data());
    const int error = errno;
    _exit(write(exec_error[1], &error, sizeof(error)) < 0 ? kExitFailed : kExitInvalid);
  }
  int error = errno;
  close(exec_error[1]);
  const bool started = pid > 0 && read(exec_error[0], &error, sizeof(error)) == 0;
  close(exec_error[0]);
  if (pid < 0) return Failed("cannot start rank ", ranks_.size(), ": ", std::strerror(error));
  ranks_.push_back({pid});
  return started ? absl::OkStatus() : Invalid("cannot run \"", command[0], "\": ", std::strerror(error));
}

int RankProcesses::Supervise() {
  while (std::ranges::any_of(ranks_, &Rank::running)) {
    const Clock::duration left = escalate_at_ ? *escalate_at_ - Clock::now() : std::chrono::hours(1);
    if (left <= Clock::duration::zero()) {
      Escalate();
      continue;
    }
    const auto seconds = std::chrono::floor<std::chrono::seconds>(left);
    const timespec timeout = {seconds.count(), std::chrono::nanoseconds(left - seconds).count()};
    siginfo_t info{};
    if (sigtimedwait(&awaited_, &info, &timeout) < 0) continue;
    if (info.si_signo == SIGCHLD) {
      Reap();
    } else {
      OnSignal(info);
    }
  }
  return interruption_ != 0 ? kExitSignalBase + interruption_ : exit_status_;
}

void RankProcesses::SignalAll(int signal) {
  for (const Rank& rank : ranks_) {
    if (rank.running) kill(rank.pid, signal);
  }
}

void RankProcesses::OnSignal(const siginfo_t& info) {
  const int signal = info.si_signo;
  sigaddset(&sent_, signal);
  // The terminal sends these to the whole process group; a second one could look like impatience.
  const bool from_keyboard = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
  if (!from_keyboard) SignalAll(signal);
  if (interruption_ != 0 || std::ranges::count(kStopSignals, signal) == 0) return;
  interruption_ = signal;
  if (!escalate_at_) escalate_at_ = Clock::now() + kGraceBeforeTerm;
}

void RankProcesses::Reap() {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    int wait_status = 0;
    if (ranks_[rank].running && waitpid(ranks_[rank].pid, &wait_status, WNOHANG) > 0) {
      ranks_[rank].running = false;
      OnExit(rank, wait_status);
    }
  }
}

void RankProcesses::OnExit(size_t rank, int wait_status) {
  int exit_status = WEXITSTATUS(wait_status);
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    if (sigismember(&sent_, signal) == 0) {
      // A shell says nothing of a closed pipe either.
      if (signal != SIGPIPE) Report(rank, ranks_[rank].pid, "was killed by " + SignalName(signal));
    } else if (exit_status_ != 0) {
      return;
    }
    exit_status = kExitSignalBase + signal;
  }
  if (exit_status == 0 || !MoreTelling(exit_status, exit_status_)) return;
  exit_status_ = exit_status;
  failed_rank_ = rank;
  if (!escalate_at_) escalate_at_ = Clock::now() + kGraceBeforeTerm;
}

void RankProcesses::Escalate() {
  // Ranks that are still running have not heard of the failure, so perhaps nobody has reported it.
  const bool explained = interruption_ != 0 || exit_status_ == kExitInvalid || exit_status_ > kExitSignalBase;
  if (next_signal_ == SIGTERM && !explained) {
    Report(failed_rank_, ranks_[failed_rank_].pid,
           absl::StrCat("exited with status ", exit_status_, "; stopping the other ranks"));
  }
  sigaddset(&sent_, next_signal_);
  SignalAll(next_signal_);
  next_signal_ = SIGKILL;
  escalate_at_ = Clock::now() + kGraceBeforeKill;
}

}  // namespace sluice
