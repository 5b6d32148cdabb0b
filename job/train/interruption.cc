#include "job/train/interruption.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <sstream>

#include "core/status.h"
#include "job/cluster_state.h"
#include "job/train/commands.h"

namespace sluice {
namespace {

// A signal handler cannot wake a thread that waits for a condition.
constexpr auto kPollInterval = std::chrono::milliseconds(20);

std::atomic<int> received_signal = 0;
std::atomic<int> interrupting_signal = 0;
static_assert(std::atomic<int>::is_always_lock_free);

}  // namespace

void InterruptRun(int signal) {
  int none = 0;
  received_signal.compare_exchange_strong(none, signal);
}

int InterruptingSignal() { return interrupting_signal; }

Interruption::Interruption(Cluster cluster)
    : cluster_(std::move(cluster)), thread_(&Interruption::Talk, this) {}

Interruption::~Interruption() {
  Request();
  if (thread_.joinable()) thread_.join();
}

bool Interruption::IsWanted() const {
  return closed_ || received_signal != 0 || StateOf(cluster_).peers->IsCalled(Peers::Channel::kInterruption);
}

bool Interruption::Begin() {
  if (received_signal != 0) Request();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !closed_ || limit_; });
  if (begun_ == limit_) return false;
  ++begun_;
  return true;
}

void Interruption::Request() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

// The ranks talk exactly once, if only at the end, so that none is left waiting for an answer.
absl::Status Interruption::Finish(bool work_is_left) {
  Request();
  thread_.join();
  interrupting_signal = work_is_left ? signal_ : 0;
  return status_;
}

void Interruption::Talk() {
  pthread_setname_np(pthread_self(), "interruption");
  std::unique_lock lock(mutex_);
  while (!IsWanted()) changed_.wait_for(lock, kPollInterval);
  closed_ = true;
  const std::string own = absl::StrCat(begun_, " ", received_signal.exchange(0));
  lock.unlock();
  const absl::StatusOr<std::vector<std::string>> all =
      StateOf(cluster_).peers->AllGatherOn(Peers::Channel::kInterruption, own);
  lock.lock();
  status_ = all.status();
  limit_ = begun_;
  for (const std::string& message : all.value_or(std::vector<std::string>())) {
    int64_t begun = 0;
    int signal = 0;
    std::istringstream(message) >> begun >> signal;
    limit_ = std::max(*limit_, begun);
    signal_ = std::max(signal_, signal);
  }
  changed_.notify_all();
}

absl::StatusOr<bool> LeaderSays(const Cluster& cluster, bool answer) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(answer ? "yes" : ""));
  return !all[0].empty();
}

}  // namespace sluice
