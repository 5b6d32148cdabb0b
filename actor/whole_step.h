// A step whose work on the device is one replay, collectives included.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "actor/lanes.h"

namespace sluice {

// Has a cycle of its own, in which one actor stands for those of the compute and collectives lanes.
class WholeStep {
 public:
  // With `with_copies`, also for those that copy from and to the host, which then overlap no other step.
  static absl::StatusOr<std::unique_ptr<WholeStep>> Create(const Plan& plan, bool with_copies, Lanes& lanes,
                                                           KernelCache& kernels);

  RunningCycle& cycle() { return cycle_; }
  // At the addresses to which `apart`, the plan's own cycle, is bound. False where the device has no replays.
  // While no step runs.
  absl::StatusOr<bool> Capture(const RunningCycle& apart, Device& device, Lanes& lanes,
                               Communicator* communicator);
  // From any thread. A replay that is being launched goes when that is done.
  void DropReplays() { replays_ = nullptr; }

 private:
  using Replays = std::vector<std::unique_ptr<Replay>>;

  explicit WholeStep(bool with_copies) : with_copies_(with_copies) {}
  bool Takes(plan::Lane lane) const;
  // Returns the number of the actor that stands for others.
  int Merge(const plan::Cycle& apart);

  bool with_copies_;
  plan::Cycle spec_;
  RunningCycle cycle_;
  std::atomic<std::shared_ptr<const Replays>> replays_;  // By firing, repeating.
};

}  // namespace sluice
