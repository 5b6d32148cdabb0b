// The threads that fire actors, and the slots that decide when.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "actor/actor.h"
#include "actor/trace.h"
#include "core/backend/communicator.h"
#include "core/backend/device.h"

namespace sluice {

// The actors of one plan::Cycle, and how far each has come.
struct RunningCycle {
  struct Member {
    Actor actor;
    // Only the last on each lane, which stands for the earlier ones.
    std::vector<int> producers;
    std::vector<int> readers;
    int64_t fired = 0;  // On a GPU this counts launches; the events say what is done.
    // Firing n records event n mod size. The host's actors have none.
    std::vector<std::unique_ptr<Event>> events;
  };

  const plan::Cycle* spec = nullptr;
  std::vector<Member> members;
  std::array<std::vector<int>, plan::Lane_ARRAYSIZE> by_lane;
  int64_t started = 0;
  // No other cycle uses the memory of its slots. The compute lane's order keeps all else apart.
  bool owns_slots = false;
};

// One thread uses the public methods at a time. After the first failure, on any rank, they all return it.
class Lanes {
 public:
  static absl::StatusOr<std::unique_ptr<Lanes>> Create(Device& device, Peers& peers,
                                                       Communicator* communicator, double timeout_seconds);
  ~Lanes() { Stop(); }

  // For use while no step runs.
  Stream& compute_stream() { return *lanes_[plan::COMPUTE].stream; }
  Stream& collectives_stream() { return *lanes_[plan::COLLECTIVES].stream; }
  // Both while no step runs. The trace must last until Stop; a cycle, until Stop or a Drain that succeeds.
  void set_trace(Trace* trace) { trace_ = trace; }
  absl::StatusOr<RunningCycle> Load(const Plan& plan, const plan::Cycle& cycle, KernelCache& kernels);

  // Lets each of the cycle's actors fire once more. Blocks while the host is two steps ahead; and while steps
  // of another cycle run, unless both own their slots.
  absl::Status Start(RunningCycle& cycle, StepCallbacks callbacks);
  // Waits for all steps. Once this or Start has returned a failure, no callback is running or will run. After
  // a step is withdrawn, both return Cancelled until this has been called to `go_on`.
  absl::Status Drain(bool go_on = false);
  // Stops all actors on all ranks. From any thread.
  void Fail(const absl::Status& status);
  // Lets the steps that were started finish, unless the job has failed, and leaves the device idle.
  void Stop();

 private:
  struct Step {
    RunningCycle* cycle = nullptr;
    int64_t firing = 0;
    StepCallbacks callbacks;
    bool held = false;  // Only its loader may fire.
  };
  // A thread that waits for a condition, and is woken only when it holds.
  struct Waiter {
    std::condition_variable wake;
    const absl::FunctionRef<bool()>* condition = nullptr;
    std::atomic<bool> signalled = false;
  };
  struct Lane {
    std::unique_ptr<Stream> stream;  // Null where the host does the work.
    std::deque<std::shared_ptr<Step>> steps;
    int actor = -1;  // That it waits to fire, or is firing, for the first of the steps.
    bool firing = false;
    Waiter waiter;
    std::thread thread;
  };

  Lanes(Device& device, Peers& peers, Communicator* communicator, double timeout_seconds);

  void RunLane(plan::Lane id);
  absl::Status Fire(Lane& lane, const Step& step, int actor);
  absl::Status AwaitOnHost(Event& event);
  void Watch();

  // These need `mutex_`.
  void Await(std::unique_lock<std::mutex>& lock, Waiter& waiter, absl::FunctionRef<bool()> condition);
  void Signal();
  // False once the lanes are stopping, or the step is withdrawn.
  bool FireWhenReady(std::unique_lock<std::mutex>& lock, Lane& lane, Step& step, int actor);
  // Whether a lane's thread may begin on the step.
  bool IsOpen(const Step& step, plan::Lane id) const;
  void FireOnCaller(std::unique_lock<std::mutex>& lock, const std::shared_ptr<Step>& step);
  void End(const Step& step);
  void Withdraw(const Step& step, const absl::Status& status);
  absl::Status AwaitRoom(std::unique_lock<std::mutex>& lock, size_t steps);
  // Each part begins with "; ".
  std::string DescribeWaits() const;

  Device& device_;
  Peers& peers_;
  Communicator* communicator_;
  std::chrono::duration<double> timeout_;
  Trace* trace_ = nullptr;

  std::mutex mutex_;
  absl::Status failure_;
  absl::Status withdrawal_;
  bool stopping_ = false;  // After a failure, or at the end.
  std::chrono::steady_clock::time_point last_progress_;
  std::deque<std::shared_ptr<Step>> running_;
  std::array<Lane, plan::Lane_ARRAYSIZE> lanes_;
  Waiter caller_;
  std::condition_variable watchdog_wake_;
  std::thread watchdog_;
};

}  // namespace sluice
