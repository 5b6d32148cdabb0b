// An actor made ready to fire: its kernels prepared and its addresses worked out.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/backend/communicator.h"
#include "core/backend/device.h"
#include "core/plan/plan.h"

namespace sluice {

// Called with the addresses of a step's inputs, to fill, or of its outputs, to read.
using HostCallback = std::function<absl::Status(std::span<void* const> buffers)>;

// An instruction that is about to be carried out.
struct Operation {
  const Plan& plan;
  const plan::Instruction& instruction;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  Stream* stream;  // Null where the host does the work.
};

using Inspection = std::function<absl::Status(const Operation&, absl::FunctionRef<absl::Status()> perform)>;

// Any of them may be null.
struct StepCallbacks {
  HostCallback load;
  HostCallback consume;
  // Called once, when the step has ended or the job has failed. It may not use the executor.
  std::function<void(const absl::Status&)> done;
  // Called in place of each instruction, on its lane's thread. It must call `perform`, once.
  Inspection inspect;
  // No other actor fires for the step until `load` is done. If that returns Cancelled, the step and those
  // behind it are dropped and the job goes on. It must then do so on all ranks.
  bool may_withdraw = false;
  // The thread that starts the step fires all its actors, which saves a tiny step the hand-offs. For one
  // rank.
  bool on_caller = false;
};

// Where a plan's buffer is for a firing.
using AddressOf = absl::FunctionRef<void*(int buffer, int64_t firing)>;

// Prepares each distinct kernel once, for as long as some actor has it.
class KernelCache {
 public:
  KernelCache(Device& device, Stream& stream) : device_(device), stream_(stream) {}
  absl::StatusOr<std::shared_ptr<Kernel>> Get(const KernelSpec& spec);
  void DropUnused();

 private:
  Device& device_;
  Stream& stream_;
  std::map<std::string, std::shared_ptr<Kernel>> kernels_;
};

// Knows what to do, not when: that is the executor's part. The plan must outlive it.
class Actor {
 public:
  static absl::StatusOr<Actor> Create(const Plan& plan, const plan::Actor& spec, KernelCache& kernels);

  // Needed before the first firing, and again whenever a buffer moves.
  void Bind(AddressOf address_of);

  // Lets later firings on `stream` be one launch each, until the next Bind. After an error they stay as they
  // were. While no step runs.
  absl::Status Capture(Stream& stream);

  // `stream` is null on the lanes that run callbacks, and `communicator` when there is one rank.
  absl::Status Fire(int64_t firing, Stream* stream, Communicator* communicator,
                    const StepCallbacks& callbacks) const;

  // Likewise, but never by a replay.
  absl::Status PerformAll(int64_t firing, Stream* stream, Communicator* communicator,
                          const StepCallbacks& callbacks) const;
  // For an actor that stands for others, and has no instructions.
  void FireBy(std::function<absl::Status(int64_t firing)> launch) { launch_ = std::move(launch); }
  // The firings after which its addresses repeat.
  int64_t period() const;

  const plan::Actor& spec() const { return *spec_; }
  // For a stall: whom its collectives wait for.
  std::string DescribePeers() const;

 private:
  struct Addresses {
    std::vector<void*> inputs;
    std::vector<void*> outputs;
    void* workspace = nullptr;
    // The same, as a collective takes them.
    std::vector<CutTensor> tensors;
    std::vector<Message> messages;
  };
  struct Action {
    const plan::Instruction* instruction = nullptr;
    std::shared_ptr<Kernel> kernel;
    size_t mesh_axis = 0;              // Of a collective.
    std::vector<Addresses> by_firing;  // Repeats with its length.
  };

  Actor(const Plan& plan, const plan::Actor& spec) : plan_(&plan), spec_(&spec) {}
  absl::Status Perform(const Action& action, const Addresses& addresses, Stream* stream,
                       Communicator* communicator, const StepCallbacks& callbacks) const;

  const Plan* plan_;
  const plan::Actor* spec_;
  std::vector<Action> actions_;
  std::function<absl::Status(int64_t)> launch_;
  std::vector<std::unique_ptr<Replay>> replays_;  // By firing, repeating. None unless captured.
};

}  // namespace sluice
