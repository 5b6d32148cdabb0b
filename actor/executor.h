// Runs a job's plans on one rank.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/actor.h"
#include "core/communicator.h"
#include "core/device.h"
#include "core/plan.h"
#include "core/tensor.h"

namespace sluice {

class HostLink;
class Lanes;
class Trace;
class VariableStore;

// Owns the memory that the plans share. One thread uses it at a time. An error while a step runs, on any
// rank, stops all actors, and every later call returns it.
class Executor {
 public:
  struct Options {
    double timeout_seconds = 600;  // Without any actor firing.
    bool trace = false;
  };

  // `communicator` may be null for one rank. All three must outlive the executor.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Device& device, Peers& peers,
                                                          Communicator* communicator, const Options& options);
  // Lets the steps that were started finish.
  ~Executor();

  // Prepares a checked plan's kernels and memory, so that its steps allocate none. Returns its number.
  absl::StatusOr<int> Add(Plan plan);

  // Starts a step. Blocks while the host is two steps ahead, or while another plan runs.
  absl::Status Submit(int plan, StepCallbacks callbacks);
  absl::Status Wait();

  // These wait for the running steps first. Tensors are row-major, of the variable's type and shape.
  absl::StatusOr<Tensor> ReadVariable(const std::string& name);
  absl::Status WriteVariable(const std::string& name, const Tensor& tensor);
  // This rank's events in Chrome's format, with commas between them.
  absl::StatusOr<std::string> TraceEvents();

 private:
  struct LoadedPlan;
  struct SharedMemory {
    Memory memory;
    int64_t bytes = -1;
  };

  Executor(Device& device, Peers& peers);
  absl::Status Grow(SharedMemory& shared, int64_t bytes, MemoryKind kind);
  void Bind(LoadedPlan& plan) const;

  Device& device_;
  Peers& peers_;
  SharedMemory arena_;
  SharedMemory host_;
  std::unique_ptr<HostLink> link_;
  std::unique_ptr<VariableStore> variables_;
  std::unique_ptr<Trace> trace_;
  std::vector<std::unique_ptr<LoadedPlan>> plans_;
  std::unique_ptr<Lanes> lanes_;
  std::unique_ptr<KernelCache> kernels_;
};

}  // namespace sluice
