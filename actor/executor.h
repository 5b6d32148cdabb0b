// Runs a job's plans on one rank.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/actor.h"
#include "actor/variable_store.h"
#include "core/backend/communicator.h"
#include "core/backend/device.h"
#include "core/plan/plan.h"
#include "core/tensor.h"

namespace sluice {

class Lanes;
class Trace;

// Memory of the caller's on the device, which a step uses in place of its own. Null, or no entry, keeps its
// own.
struct Loans {
  std::vector<void*> inputs;   // As `load` gets them. It must not touch these, nor `consume` those.
  std::vector<void*> outputs;  // As `consume` gets them.

  bool operator==(const Loans&) const = default;
};

// Owns the memory that the plans share. One thread uses it at a time. An error while a step runs, on any
// rank, stops all actors, and every later call returns it.
class Executor {
 public:
  struct Options {
    double timeout_seconds = kDefaultTimeoutSeconds;  // Without any actor firing.
    bool trace = false;
    std::shared_ptr<VariableStore> store;  // To share with other executors. By default, a new one.
  };

  // `communicator` may be null for one rank. All three must outlive the executor.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Device& device, Peers& peers,
                                                          Communicator* communicator, const Options& options);
  // Lets the steps that were started finish.
  ~Executor();

  // Prepares a checked plan's kernels and memory, so that its steps allocate none. Returns its number. The
  // ranks with which it has exchanges add theirs at the same time.
  absl::StatusOr<int> Add(Plan plan);
  // Steps of plans that have `own_slots` follow each other as closely as those of one plan do.
  absl::StatusOr<int> Add(std::shared_ptr<ResidentPlan> plan, bool own_slots = false);
  // For a plan of many steps: makes each of its compute tasks one launch, where the device can. Submit does
  // it again if memory has moved since. A task that cannot be captured runs as before, with a warning.
  absl::Status Capture(int plan);
  // Or makes each of its steps one launch, as in WholeStep. If that does not give true on all ranks, all must
  // go on to Capture. Steps that are inspected still go one instruction at a time. Copies are taken in only
  // on one rank.
  absl::StatusOr<bool> CaptureWhole(int plan, bool with_copies);
  // After a Wait that succeeded. The arena shrinks if most of it is left with no use.
  void Remove(int plan);
  int64_t arena_bytes() const { return arena_.bytes; }

  // Starts a step. Blocks while the host is two steps ahead, or while a plan with the same slots runs. Loans
  // must last until the step has ended.
  absl::Status Submit(int plan, StepCallbacks callbacks, const Loans& loans = {});
  // After a step is withdrawn, every call returns Cancelled until this one has.
  absl::Status Wait();
  // Likewise, but that it leaves a withdrawal for Wait to report.
  absl::Status Settle();
  // Waits, and copies a tensor from the device to the host.
  absl::StatusOr<Tensor> Download(const Tensor& tensor);

  // For use after a Wait that succeeded.
  VariableStore& store() const { return *store_; }
  // Waits, and gives this rank's trace so far, for this thread to read before the next step.
  absl::StatusOr<const Trace*> AwaitTrace();

 private:
  struct LoadedPlan;
  struct SharedMemory {
    Memory memory;
    int64_t bytes = -1;
  };

  Executor(Device& device, Peers& peers, Communicator* communicator);
  absl::Status Grow(SharedMemory& shared, int64_t bytes, MemoryKind kind);
  absl::Status GiveOwnSlots(LoadedPlan& plan);
  // NCCL wants all ranks to replay or none, so no loan, which is one rank's affair, may get into such a
  // replay.
  bool ReplaysWithPeers(const LoadedPlan& plan) const;
  void Bind(LoadedPlan& plan) const;
  absl::Status Recapture(LoadedPlan& plan);
  // Brings the plan's addresses and replays up to date.
  absl::Status Ready(int plan, const Loans& loans);

  Device& device_;
  Peers& peers_;
  Communicator* communicator_;
  SharedMemory arena_;
  SharedMemory host_;
  std::shared_ptr<VariableStore> store_;
  std::unique_ptr<Trace> trace_;
  std::unique_ptr<Lanes> lanes_;
  std::unique_ptr<HostLink> link_;
  std::unique_ptr<KernelCache> kernels_;
  std::map<int, std::unique_ptr<LoadedPlan>> plans_;
  int next_plan_ = 0;
  bool warned_of_capture_ = false;
};

}  // namespace sluice
