#include "job/train/interruption.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <map>
#include <sstream>

#include "core/base/status.h"
#include "job/ranks/cluster_state.h"

namespace sluice {
namespace {

// A signal handler cannot wake a thread that waits for a condition.
constexpr auto kPollInterval = std::chrono::milliseconds(20);

std::atomic<int> received_signal = 0;
static_assert(std::atomic<int>::is_always_lock_free);

// Slurm and a process group's signal reach a rank both directly and through the launcher, so a second one
// means nothing here.
void TakeSignal(int signal) {
  int none = 0;
  received_signal.compare_exchange_strong(none, signal);
}

// Ranks may share a process.
std::mutex handlers_mutex;
int handlers_wanted = 0;
std::map<int, struct sigaction> former_handlers;

}  // namespace

SavingOnSignals::SavingOnSignals() {
  const std::lock_guard lock(handlers_mutex);
  if (handlers_wanted++ > 0) return;
  received_signal = 0;
  struct sigaction action{};
  action.sa_handler = TakeSignal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) {
    sigaction(signal, nullptr, &former_handlers[signal]);
    // Under nohup it stays ignored.
    if (signal != SIGHUP || former_handlers[signal].sa_handler != SIG_IGN)
      sigaction(signal, &action, nullptr);
  }
}

SavingOnSignals::~SavingOnSignals() {
  const std::lock_guard lock(handlers_mutex);
  if (--handlers_wanted > 0) return;
  for (const auto& [signal, action] : former_handlers) sigaction(signal, &action, nullptr);
}

Interruption::Interruption(Cluster cluster)
    : cluster_(std::move(cluster)), thread_(&Interruption::Talk, this) {}

Interruption::~Interruption() {
  Request();
  if (thread_.joinable()) thread_.join();
}

bool Interruption::IsWanted() const {
  return wants_stop_ || wants_pause_ || received_signal != 0 ||
         StateOf(cluster_).peers->IsCalled(Peers::Channel::kInterruption);
}

Interruption::Verdict Interruption::Begin() {
  if (received_signal != 0) Request();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return limit_ || !(wants_stop_ || wants_pause_ || meeting_); });
  if (!pauses_.empty() && pauses_.front() == begun_) {
    pauses_.pop_front();
    return Verdict::kPause;
  }
  if (begun_ == limit_) return Verdict::kStop;
  ++begun_;
  return Verdict::kGo;
}

void Interruption::RequestPause() {
  const std::lock_guard lock(mutex_);
  wants_pause_ = true;
  changed_.notify_all();
}

void Interruption::Request() {
  const std::lock_guard lock(mutex_);
  wants_stop_ = true;
  changed_.notify_all();
}

// The ranks always meet to stop, if only at the end, so that none is left waiting for an answer.
absl::StatusOr<int> Interruption::Finish() {
  Request();
  thread_.join();
  RETURN_IF_ERROR(status_);
  return signal_;
}

void Interruption::Talk() {
  pthread_setname_np(pthread_self(), "interruption");
  std::unique_lock lock(mutex_);
  while (!limit_) {
    while (!IsWanted()) changed_.wait_for(lock, kPollInterval);
    Meet(lock);
    changed_.notify_all();
  }
}

void Interruption::Meet(std::unique_lock<std::mutex>& lock) {
  meeting_ = true;
  wants_pause_ = false;
  const int own_signal = received_signal.exchange(0);
  const std::string own = absl::StrCat(begun_, " ", own_signal, " ", wants_stop_ || own_signal != 0 ? 1 : 0);
  lock.unlock();
  const absl::StatusOr<std::vector<std::string>> all =
      StateOf(cluster_).peers->AllGatherOn(Peers::Channel::kInterruption, own);
  lock.lock();
  meeting_ = false;
  status_ = all.status();
  int64_t most = begun_;
  bool stops = !all.ok();
  for (const std::string& message : all.value_or(std::vector<std::string>())) {
    int64_t begun = 0;
    int signal = 0;
    bool wants_stop = false;
    std::istringstream(message) >> begun >> signal >> wants_stop;
    most = std::max(most, begun);
    signal_ = std::max(signal_, signal);
    stops = stops || wants_stop;
  }
  if (stops) {
    limit_ = most;
  } else {
    pauses_.push_back(most);
  }
}

absl::StatusOr<bool> LeaderSays(const Cluster& cluster, bool answer) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(answer ? "yes" : ""));
  return !all[0].empty();
}

}  // namespace sluice
