#include "actor/lanes.h"

#include <glog/logging.h>
#include <pthread.h>

#include <algorithm>

#include "core/base/status.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

// The step that is running, and two ahead of it.
constexpr size_t kMaxRunningSteps = 3;
// Waits spin only briefly, since on a CPU the thread that they wait for may need this very core.
constexpr auto kSpin = std::chrono::microseconds(5);
constexpr auto kEventPollInterval = std::chrono::microseconds(20);
constexpr auto kWatchInterval = std::chrono::milliseconds(50);
constexpr auto kHeartbeatLead = std::chrono::seconds(1);
// If the watchdog oversleeps by this much, the process was suspended, which is no stall.
constexpr auto kSuspension = std::chrono::seconds(1);

bool RunsOnHost(plan::Lane lane) { return lane == plan::LOADER || lane == plan::CONSUMER; }

Event& EventOf(const RunningCycle::Member& member, int64_t firing) {
  return *member.events[firing % std::ssize(member.events)];
}

// Calls `visit(other, firing, is_producer)` for each firing that must come before this one.
template <typename Visitor>
void ForEachAwaited(const RunningCycle& cycle, int actor, int64_t firing, Visitor visit) {
  const RunningCycle::Member& member = cycle.members[actor];
  for (const int producer : member.producers) visit(cycle.members[producer], firing, true);
  const int64_t returned = firing - member.actor.spec().slots();
  if (returned < 0) return;
  for (const int reader : member.readers) visit(cycle.members[reader], returned, false);
}

void KeepLastOfLane(const plan::Cycle& cycle, std::vector<int>& actors, int actor) {
  const auto rival = std::ranges::find_if(
      actors, [&](int other) { return cycle.actors(other).lane() == cycle.actors(actor).lane(); });
  if (rival == actors.end()) {
    actors.push_back(actor);
  } else {
    *rival = std::max(*rival, actor);
  }
}

// Gradient buckets and updates come from no line of the job, so the last op before them that does is given
// too.
std::string PlaceOf(const RunningCycle& cycle, const Actor& actor) {
  const auto& instructions = actor.spec().instructions();
  if (instructions.empty() || instructions[0].origin().empty()) return "";
  const auto has_line = [](const plan::Instruction& each) { return each.origin().ends_with(')'); };
  std::string before;
  for (size_t i = 0; !has_line(instructions[0]) && &cycle.members[i].actor != &actor; ++i) {
    for (const plan::Instruction& earlier : cycle.members[i].actor.spec().instructions()) {
      if (has_line(earlier)) before = ", after " + earlier.origin();
    }
  }
  return absl::StrCat(" at ", instructions[0].origin(), before);
}

}  // namespace

Lanes::Lanes(Device& device, Peers& peers, Communicator* communicator, double timeout_seconds)
    : device_(device), peers_(peers), communicator_(communicator), timeout_(timeout_seconds) {}

absl::StatusOr<std::unique_ptr<Lanes>> Lanes::Create(Device& device, Peers& peers, Communicator* communicator,
                                                     double timeout_seconds) {
  std::unique_ptr<Lanes> lanes(new Lanes(device, peers, communicator, timeout_seconds));
  for (int id = 0; id < plan::Lane_ARRAYSIZE; ++id) {
    if (RunsOnHost(static_cast<plan::Lane>(id))) continue;
    ASSIGN_OR_RETURN(lanes->lanes_[id].stream, device.CreateStream());
  }
  lanes->watchdog_ = std::thread(&Lanes::Watch, lanes.get());
  return lanes;
}

void Lanes::Stop() {
  if (!watchdog_.joinable()) return;
  Drain(/*go_on=*/true).IgnoreError();
  const bool failed = !Drain().ok();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    Signal();
  }
  const auto join = [](std::thread& thread) {
    if (thread.joinable()) thread.join();
  };
  watchdog_.join();
  // Other lanes may be blocked behind a collective that will never end; aborting needs its own lane out.
  join(lanes_[plan::COLLECTIVES].thread);
  device_.AttachThread().IgnoreError();
  if (failed && communicator_ != nullptr) communicator_->Abort();
  for (Lane& lane : lanes_) join(lane.thread);
  // The device must be done with the memory before that is freed.
  for (Lane& lane : lanes_) {
    if (failed && lane.stream != nullptr) lane.stream->Synchronize().IgnoreError();
  }
}

absl::StatusOr<RunningCycle> Lanes::Load(const Plan& plan, const plan::Cycle& cycle, KernelCache& kernels) {
  RunningCycle running{.spec = &cycle};
  size_t event_count = kMaxRunningSteps;
  for (const plan::Actor& spec : cycle.actors()) {
    ASSIGN_OR_RETURN(Actor actor, Actor::Create(plan, spec, kernels));
    running.members.push_back({std::move(actor)});
    event_count = std::max<size_t>(event_count, spec.slots());
  }
  for (int index = 0; index < cycle.actors_size(); ++index) {
    const plan::Lane id = cycle.actors(index).lane();
    running.by_lane[id].push_back(index);
    for (const int producer : cycle.actors(index).producers()) {
      KeepLastOfLane(cycle, running.members[index].producers, producer);
      KeepLastOfLane(cycle, running.members[producer].readers, index);
    }
    // So that none is recorded again while another actor has yet to wait for it, or its step is running.
    for (size_t count = 0; count < event_count && !RunsOnHost(id); ++count) {
      ASSIGN_OR_RETURN(running.members[index].events.emplace_back(), device_.CreateEvent(false));
    }
    if (!lanes_[id].thread.joinable()) lanes_[id].thread = std::thread(&Lanes::RunLane, this, id);
  }
  return running;
}

absl::Status Lanes::Start(RunningCycle& cycle, StepCallbacks callbacks) {
  std::unique_lock lock(mutex_);
  const auto may_overlap = [&](const RunningCycle& last) {
    return &last == &cycle || (last.owns_slots && cycle.owns_slots);
  };
  const bool overlaps = !callbacks.on_caller && !running_.empty() && may_overlap(*running_.back()->cycle);
  absl::Status status = AwaitRoom(lock, overlaps ? kMaxRunningSteps - 1 : 0);
  status.Update(withdrawal_);
  if (!status.ok()) {
    if (callbacks.done) callbacks.done(status);
    return status;
  }
  if (running_.empty()) last_progress_ = Clock::now();
  const std::shared_ptr<Step> step =
      running_.emplace_back(std::make_shared<Step>(&cycle, cycle.started++, std::move(callbacks)));
  step->held = step->callbacks.may_withdraw;
  for (size_t id = 0; id < lanes_.size(); ++id) {
    if (!cycle.by_lane[id].empty()) lanes_[id].steps.push_back(step);
  }
  if (step->callbacks.on_caller) FireOnCaller(lock, step);
  Signal();
  return absl::OkStatus();
}

// In the plan's order, in which no actor waits for a later one.
void Lanes::FireOnCaller(std::unique_lock<std::mutex>& lock, const std::shared_ptr<Step>& step) {
  for (int actor = 0; actor < std::ssize(step->cycle->members); ++actor) {
    Lane& lane = lanes_[step->cycle->spec->actors(actor).lane()];
    if (stopping_ || !FireWhenReady(lock, lane, *step, actor)) return;
    lane.actor = -1;
  }
  for (Lane& lane : lanes_) lane.steps.clear();
  End(*step);
}

bool Lanes::IsOpen(const Step& step, plan::Lane id) const {
  if (step.callbacks.on_caller) return false;
  for (const std::shared_ptr<Step>& earlier : running_) {
    if (earlier->held) return id == plan::LOADER;
    if (earlier.get() == &step) break;
  }
  return true;
}

void Lanes::End(const Step& step) {
  running_.pop_front();
  if (step.callbacks.done) step.callbacks.done(absl::OkStatus());
  Signal();
}

absl::Status Lanes::Drain(bool go_on) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(AwaitRoom(lock, 0));
  return go_on ? std::exchange(withdrawal_, absl::OkStatus()) : withdrawal_;
}

absl::Status Lanes::AwaitRoom(std::unique_lock<std::mutex>& lock, size_t steps) {
  Await(lock, caller_, [&] {
    if (failure_.ok()) return running_.size() <= steps;
    return !lanes_[plan::LOADER].firing && !lanes_[plan::CONSUMER].firing;
  });
  return failure_;
}

void Lanes::Await(std::unique_lock<std::mutex>& lock, Waiter& waiter, absl::FunctionRef<bool()> condition) {
  if (condition()) return;
  waiter.condition = &condition;
  waiter.signalled = false;
  lock.unlock();
  for (const auto end = Clock::now() + kSpin; !waiter.signalled && Clock::now() < end;)
    __builtin_ia32_pause();
  lock.lock();
  waiter.wake.wait(lock, condition);
  waiter.condition = nullptr;
}

void Lanes::Signal() {
  const auto signal = [](Waiter& waiter) {
    if (waiter.condition == nullptr || !(*waiter.condition)()) return;
    waiter.signalled = true;
    waiter.wake.notify_one();
  };
  for (Lane& lane : lanes_) signal(lane.waiter);
  signal(caller_);
  if (stopping_) watchdog_wake_.notify_one();
}

void Lanes::RunLane(plan::Lane id) {
  pthread_setname_np(pthread_self(), std::string(NameOf(id)).c_str());
  if (const absl::Status status = device_.AttachThread(); !status.ok()) Fail(status);
  Lane& lane = lanes_[id];
  std::unique_lock lock(mutex_);
  while (true) {
    Await(lock, lane.waiter,
          [&] { return stopping_ || (!lane.steps.empty() && IsOpen(*lane.steps.front(), id)); });
    if (stopping_) return;
    const std::shared_ptr<Step> step = lane.steps.front();
    const auto fire = [&](int actor) { return FireWhenReady(lock, lane, *step, actor); };
    if (!std::ranges::all_of(step->cycle->by_lane[id], fire)) continue;
    lane.actor = -1;
    lane.steps.pop_front();
    // The consumer waits for all other actors, so its firing ends the step.
    if (id == plan::CONSUMER) End(*step);
  }
}

bool Lanes::FireWhenReady(std::unique_lock<std::mutex>& lock, Lane& lane, Step& step, int actor) {
  lane.actor = actor;
  Await(lock, lane.waiter, [&] {
    bool ready = true;
    ForEachAwaited(*step.cycle, actor, step.firing,
                   [&](const RunningCycle::Member& other, int64_t firing, bool) {
                     ready = ready && other.fired > firing;
                   });
    return ready || stopping_;
  });
  if (stopping_) return false;
  lane.firing = true;
  lock.unlock();
  const absl::Status status = Fire(lane, step, actor);
  const bool withdraws = step.held && absl::IsCancelled(status);
  if (!status.ok() && !withdraws) Fail(status);
  lock.lock();
  lane.firing = false;
  if (withdraws) {
    Withdraw(step, status);
  } else {
    ++step.cycle->members[actor].fired;
    if (step.held) step.held = false;  // Other lanes read it without the lock, once it is false.
  }
  last_progress_ = Clock::now();
  Signal();
  return !stopping_ && !withdraws;
}

void Lanes::Withdraw(const Step& step, const absl::Status& status) {
  if (stopping_) return;
  const auto first = std::ranges::find_if(running_, [&](const auto& other) { return other.get() == &step; });
  for (const std::shared_ptr<Step>& dropped : std::ranges::subrange(first, running_.end())) {
    if (dropped->callbacks.done) dropped->callbacks.done(status);
    for (Lane& lane : lanes_) std::erase(lane.steps, dropped);
    --dropped->cycle->started;
  }
  running_.erase(first, running_.end());
  lanes_[plan::LOADER].actor = -1;
  withdrawal_ = status;
}

absl::Status Lanes::Fire(Lane& lane, const Step& step, int actor) {
  const RunningCycle::Member& member = step.cycle->members[actor];
  Stream* stream = lane.stream.get();
  absl::Status status;
  ForEachAwaited(
      *step.cycle, actor, step.firing, [&](const RunningCycle::Member& other, int64_t firing, bool) {
        // On one stream a slot passes at launch, and what the host has done is done.
        if (!status.ok() || other.events.empty() || other.actor.spec().lane() == member.actor.spec().lane())
          return;
        status =
            stream != nullptr ? stream->Wait(EventOf(other, firing)) : AwaitOnHost(EventOf(other, firing));
      });
  RETURN_IF_ERROR(status);

  Trace::Span* span = nullptr;
  if (trace_ != nullptr) {
    ASSIGN_OR_RETURN(span, trace_->Begin(*step.cycle->spec, actor, step.firing, stream));
  }
  RETURN_IF_ERROR(member.actor.Fire(step.firing, stream, communicator_, step.callbacks));
  RETURN_IF_ERROR(Trace::End(span, stream));
  return stream == nullptr ? absl::OkStatus() : stream->Record(EventOf(member, step.firing));
}

absl::Status Lanes::AwaitOnHost(Event& event) {
  for (const auto spin_end = Clock::now() + kSpin;;) {
    ASSIGN_OR_RETURN(const bool done, event.Done());
    if (done) return absl::OkStatus();
    RETURN_IF_ERROR(peers_.status());
    if (Clock::now() > spin_end) std::this_thread::sleep_for(kEventPollInterval);
  }
}

void Lanes::Watch() {
  pthread_setname_np(pthread_self(), "watchdog");
  absl::Status status = device_.AttachThread();
  // If a rank has fallen silent, let its heartbeats run out first: they tell which one it is.
  const auto patience =
      timeout_ + std::min<decltype(timeout_)>(timeout_ / 2, kHeartbeatLead) * (peers_.size() > 1 ? 1 : 0);
  for (Clock::time_point awake = Clock::now(); status.ok();) {
    std::unique_lock lock(mutex_);
    if (watchdog_wake_.wait_for(lock, kWatchInterval, [&] { return stopping_; })) return;
    const Clock::time_point before = std::exchange(awake, Clock::now());
    if (awake - before > kSuspension) last_progress_ = awake;
    if (!running_.empty() && awake - last_progress_ > patience) {
      status =
          WithCause({Cause::Kind::kStall},
                    absl::DeadlineExceededError(absl::StrCat("rank ", peers_.rank(), " made no progress for ",
                                                             timeout_.count(), " s", DescribeWaits())));
      // A callback that is stuck keeps this from being returned.
      LOG_IF(ERROR, lanes_[plan::LOADER].firing || lanes_[plan::CONSUMER].firing) << status.message();
    }
    lock.unlock();
    status.Update(peers_.status());
    if (communicator_ != nullptr) status.Update(communicator_->Poll());
  }
  Fail(status);
}

void Lanes::Fail(const absl::Status& status) {
  peers_.Fail(status);
  const std::lock_guard lock(mutex_);
  if (stopping_) return;
  // The job's first failure, of which this one may be just an echo.
  failure_ = peers_.status();
  failure_.Update(status);
  if (absl::IsDeadlineExceeded(failure_) && CauseOf(failure_).kind != Cause::Kind::kStall &&
      !running_.empty()) {
    failure_ =
        Reworded(failure_, failure_.message(), "; rank ", peers_.rank(), " is in a step", DescribeWaits());
  }
  stopping_ = true;
  for (const std::shared_ptr<Step>& step : running_) {
    if (step->callbacks.done) step->callbacks.done(failure_);
  }
  Signal();
}

std::string Lanes::DescribeWaits() const {
  std::string text;
  const auto describe = [&](const Step& step, const Actor& actor, bool running) {
    const plan::Actor& spec = actor.spec();
    absl::StrAppend(&text, "; \"", spec.name(), "\"", PlaceOf(*step.cycle, actor));
    if (running)
      text += spec.lane() == plan::COLLECTIVES ? " waits for " + actor.DescribePeers() : " is running";
  };
  // On a GPU the lanes have moved on, and only the events say where the device is.
  const Step& oldest = *running_.front();
  for (const RunningCycle::Member& member : oldest.cycle->members) {
    // A whole step has no instructions of its own.
    const bool idle =
        member.actor.spec().instructions().empty() && member.actor.spec().lane() != plan::COMPUTE;
    if (member.fired <= oldest.firing || member.events.empty() || idle ||
        EventOf(member, oldest.firing).Done().value_or(true))
      continue;
    describe(oldest, member.actor, true);
    break;
  }
  for (const Lane& lane : lanes_) {
    if (lane.actor < 0) continue;
    const Step& step = *lane.steps.front();
    describe(step, step.cycle->members[lane.actor].actor, lane.firing);
    bool described = lane.firing;
    ForEachAwaited(*step.cycle, lane.actor, step.firing,
                   [&](const RunningCycle::Member& other, int64_t firing, bool is_producer) {
                     if (other.fired > firing || std::exchange(described, true)) return;
                     absl::StrAppend(&text, " waits for \"", other.actor.spec().name(),
                                     is_producer ? "\" to fill" : "\" to return", " a slot");
                   });
  }
  return text;
}

}  // namespace sluice
