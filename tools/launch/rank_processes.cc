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
#include <fstream>
#include <iterator>

#include "core/base/status.h"
#include "tools/launch/exit_status.h"

namespace sluice {
namespace {

// Ranks learn of a failure within milliseconds, and then need to finish a kernel and print the cause.
constexpr auto kGraceBeforeTerm = std::chrono::seconds(3);
constexpr auto kGraceBeforeKill = std::chrono::seconds(3);
// `timeout` and others signal a process and then its group. That is one request, not impatience.
constexpr auto kEchoOfSignal = std::chrono::milliseconds(500);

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

bool AsksForSave(int signal) {
  return signal == SIGTERM || signal == SIGUSR1 || signal == SIGINT || signal == SIGHUP;
}

std::set<pid_t> Children() {
  std::ifstream list("/proc/thread-self/children");
  return {std::istream_iterator<pid_t>(list), {}};
}

// A rank that fails makes the others exit with 1, and sometimes sooner than itself.
bool MoreTelling(int exit_status, int than) {
  return than == 0 || (than == kExitFailed && exit_status != kExitFailed);
}

}  // namespace

RankProcesses::RankProcesses(std::chrono::seconds shutdown_timeout, bool usr1_stops)
    : shutdown_timeout_(shutdown_timeout), usr1_stops_(usr1_stops), known_children_(Children()) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  sigemptyset(&passed_on_);
  sigemptyset(&awaited_);
  for (const int signal : kStopSignals) sigaddset(&awaited_, signal);
  for (const int signal : {SIGUSR1, SIGUSR2}) sigaddset(&awaited_, signal);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) sigdelset(&awaited_, SIGHUP);  // Under nohup.
  // Were it ignored, the ranks' exit statuses would be lost.
  const struct sigaction default_action{};
  sigaction(SIGCHLD, &default_action, &original_child_action_);
  // Ctrl-C also ends a `tee`, and the ranks would die with the launcher at its next message.
  original_pipe_handler_ = std::signal(SIGPIPE, SIG_IGN);
  sigaddset(&awaited_, SIGCHLD);
  sigprocmask(SIG_BLOCK, &awaited_, &original_mask_);
}

RankProcesses::~RankProcesses() {
  SignalAll(SIGKILL);
  for (const Rank& rank : ranks_) {
    if (rank.running) waitpid(rank.pid, nullptr, 0);
  }
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  std::signal(SIGPIPE, original_pipe_handler_);
  sigaction(SIGCHLD, &original_child_action_, nullptr);
  sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
}

absl::Status RankProcesses::Start(int rank, const std::vector<std::string>& command,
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
    std::signal(SIGPIPE, original_pipe_handler_);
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
  if (pid < 0) return Failed("cannot start rank ", rank, ": ", std::strerror(error));
  ranks_.push_back({rank, pid});
  known_children_.insert(pid);
  return started ? absl::OkStatus() : Invalid("cannot run \"", command[0], "\": ", std::strerror(error));
}

RankProcesses::Outcome RankProcesses::Supervise() {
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
  if (outcome_.exit_status == kExitWouldRepeat) outcome_.exit_status = kExitFailed;
  if (interruption_ == 0) return outcome_;
  // A save that failed must not look like one that worked.
  const bool ranks_decide = AsksForSave(interruption_) && outcome_.exit_status != 0;
  return {ranks_decide ? outcome_.exit_status : kExitSignalBase + interruption_, false};
}

void RankProcesses::Report(const Rank& rank, const std::string& what) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::fprintf(stderr, "sluice: rank %d (pid %d on %s) %s\n", rank.number, rank.pid, host.data(),
               what.c_str());
}

void RankProcesses::SignalAll(int signal) {
  for (const Rank& rank : ranks_) {
    if (rank.running) kill(rank.pid, signal);
  }
}

void RankProcesses::OnSignal(const siginfo_t& info) {
  const int signal = info.si_signo;
  sigaddset(&passed_on_, signal);
  // The terminal sends these to the whole process group; a second one could look like impatience.
  const bool from_keyboard = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
  if (!from_keyboard) SignalAll(signal);
  if (std::ranges::count(kStopSignals, signal) == 0 && !(signal == SIGUSR1 && usr1_stops_)) return;
  SignalAll(SIGCONT);  // A suspended rank can neither save nor end.
  if (interruption_ == 0) {
    interruption_ = signal;
    interrupted_at_ = Clock::now();
  }
  // A terminal that closes may send several, and may do so during a save.
  if (signal != SIGHUP && Clock::now() - interrupted_at_ > kEchoOfSignal) {
    next_signal_ = SIGKILL;
    EscalateWithin({});
  } else if (AsksForSave(signal)) {
    AwaitSave();
  } else {
    EscalateWithin(kGraceBeforeTerm);
  }
}

// A script that is told to stop often dies alone, and leaves the trainer that it started to this process.
void RankProcesses::AdoptOrphans(int number) {
  for (const pid_t orphan : Children()) {
    if (!known_children_.insert(orphan).second || waitpid(orphan, nullptr, WNOHANG) != 0) continue;
    ranks_.push_back({number, orphan});
    adopted_ = true;
    if (interruption_ != 0) kill(orphan, interruption_);
  }
}

void RankProcesses::Reap() {
  for (Rank& rank : ranks_) {
    int wait_status = 0;
    if (!rank.running || waitpid(rank.pid, &wait_status, WNOHANG | WUNTRACED | WCONTINUED) <= 0) continue;
    rank.suspended = WIFSTOPPED(wait_status);
    rank.running = rank.suspended || WIFCONTINUED(wait_status);
    if (rank.suspended && WSTOPSIG(wait_status) == SIGSTOP) Report(rank, "was suspended by SIGSTOP");
    if (rank.running) continue;
    if (interruption_ != 0) AdoptOrphans(rank.number);
    // Whether the save worked is then for the orphans to say.
    if (adopted_ && WIFSIGNALED(wait_status) && WTERMSIG(wait_status) == interruption_) continue;
    OnExit(rank, wait_status);
    if (outcome_.exit_status != 0) AdoptOrphans(rank.number);
  }
  // Those will not hear of the failure, however long they are given.
  const auto awake = [](const Rank& rank) { return rank.running && !rank.suspended; };
  if (outcome_.exit_status != 0 && std::ranges::none_of(ranks_, awake)) {
    escalated_ = true;
    SignalAll(SIGKILL);
  }
}

void RankProcesses::OnExit(const Rank& rank, int wait_status) {
  const bool killed = WIFSIGNALED(wait_status);
  const int exit_status = killed ? kExitSignalBase + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
  const int signal = exit_status - kExitSignalBase;  // A rank that handles one exits with the same status.
  if (exit_status == 0 || (escalated_ && (signal == SIGTERM || signal == SIGKILL))) return;

  const bool asked = killed ? sigismember(&passed_on_, signal) == 1 : AsksForSave(signal);
  // A shell says nothing of a closed pipe either.
  const bool accident = !asked && signal != SIGPIPE;
  if (killed && accident) Report(rank, "was killed by " + SignalName(signal));
  if (asked && AsksForSave(signal) && (!killed || interruption_ != 0)) {
    AwaitSave();
  } else {
    EscalateWithin(kGraceBeforeTerm);
  }
  if (!MoreTelling(exit_status, outcome_.exit_status)) return;
  outcome_ = {exit_status, accident && exit_status != kExitInvalid && exit_status != kExitWouldRepeat};
  telling_rank_ = &rank;
}

void RankProcesses::EscalateWithin(Clock::duration grace) {
  escalate_at_ = std::min(escalate_at_.value_or(Clock::time_point::max()), Clock::now() + grace);
}

void RankProcesses::AwaitSave() {
  if (save_by_) return;
  save_by_ = Clock::now() + shutdown_timeout_;
  next_signal_ = SIGKILL;
  EscalateWithin(shutdown_timeout_);
}

void RankProcesses::Escalate() {
  const int status = outcome_.exit_status;
  if (escalated_) {
    // All has been said.
  } else if (save_by_ && Clock::now() >= *save_by_) {
    Report(*std::ranges::find_if(ranks_, &Rank::running),
           absl::StrCat("did not end within ", shutdown_timeout_.count(),
                        " s (--shutdown-timeout); killing the ranks"));
  } else if (interruption_ == 0 && status != kExitInvalid && status <= kExitSignalBase) {
    // Ranks that are still running have not heard of the failure, so perhaps nobody has reported it.
    Report(*telling_rank_, absl::StrCat("exited with status ", status, "; stopping the other ranks"));
  }
  escalated_ = true;
  SignalAll(next_signal_);
  next_signal_ = SIGKILL;
  escalate_at_ = Clock::now() + kGraceBeforeKill;
}

}  // namespace sluice
