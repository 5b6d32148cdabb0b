// A machine with simulated GPUs. It stands in for NVIDIA's libraries at link level, under the real CUDA
// back end and NCCL communicator, and notes everything that would be wrong on a real one.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend/communicator.h"
#include "core/backend/device.h"

namespace sluice::gpu_sim {

enum class FaultKind : uint8_t {
  kUnorderedAccess,
  kWaitBeforeRecord,
  kStall,  // An allocation, synchronisation or first load in a warm step or behind a collective.
  kWrongDevice,
  kCollectiveOrder,
  kIllegalInCapture,
  kMisuse,  // Any other call that a library's documentation rules out.
};

struct Fault {
  FaultKind kind;
  std::string message;
};

// Over all GPUs. What is captured counts each time that it is replayed.
struct Counts {
  int64_t launches =
      0;  // The host's calls that give a stream work: a kernel, copy, collective or whole graph.
  int64_t convolutions = 0;
  int64_t tensor_core_products = 0;  // Convolutions and matrix products.
  int64_t collectives = 0;
  int64_t epilogues = 0;  // Of convolutions and matrix products.
  int64_t fused_attentions = 0;
  int64_t trials = 0;                // Launches of the libraries' kernels while ops are prepared.
  int64_t library_microseconds = 0;  // What their other launches took, by made-up times.
};

struct Options {
  int gpus = 1;
  int architecture = 90;  // What the GPUs say of themselves. cuDNN takes them for H100s all the same.
  // With 0, no work runs until the host can do nothing but wait for it. Other seeds run some of it early.
  uint64_t seed = 0;
  // cuDNN and cuBLASLt suggest nothing for attention or an epilogue.
  bool refuses_fusion = false;
  // Without it, only the order of work is checked, and the GPUs' memory is addresses with nothing behind.
  bool arithmetic = true;
  // Instantiating a graph fails, as on a full GPU.
  bool refuses_graphs = false;
  int refuses_graphs_on = -1;  // Just this GPU.
  // Kernels compute in a trial too, and ours take 10 microseconds.
  bool computes_trials = false;
  // cuDNN's plans for a product with an epilogue write nothing.
  bool botches_epilogues = false;
  bool botches_a_sample = false;  // cuDNN's sampler, in the middle of its output.
  // What cuDNN's sampler gives where the grid is NaN, and its time.
  double sampled_at_nan = NAN;
  int64_t sampler_microseconds = 1'000'000;
  // Gives the factor by which other work stretches a time that is read from two events.
  std::function<double()> slowdown;
  // Sees the operands that a library's kernel reads, as it runs in a trial. Needs `arithmetic`.
  std::function<void(const std::vector<std::string_view>& inputs)> watch_trial;
  // Put round what the plug-in makes, to plant faults.
  std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)> wrap_device;
  std::function<std::unique_ptr<Communicator>(std::unique_ptr<Communicator>, int rank)> wrap_communicator;
};

class Machine;

// While one exists, VisibleGpus and LoadCudaPlugin find its GPUs. It must outlive all that is made on them.
class Simulation {
 public:
  explicit Simulation(Options options = {});
  ~Simulation();

  // While warm, nothing may allocate, synchronise or load code.
  void SetWarm(bool warm);
  // Tells of the host's own use of pinned memory, which no library sees.
  void HostAccess(const void* address, int64_t bytes, bool writes);

  // As after an illegal address, every later synchronisation fails.
  void Wreck();

  // The first few of each kind.
  std::vector<Fault> faults() const;
  // Since the last call.
  Counts TakeCounts();
  // Of our own.
  std::vector<std::string> KernelsNeverLaunched() const;

 private:
  std::unique_ptr<Machine> machine_;
};

}  // namespace sluice::gpu_sim
