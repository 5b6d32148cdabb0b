// The CUDA runtime's kernels. What it loads as a cubin is the source that nvrtc.cc passed on.
#include <list>
#include <optional>

#include "test/gpu_sim/cpu_functions.h"
#include "test/gpu_sim/grid.h"
#include "test/gpu_sim/libraries/runtime.h"

struct CUlib_st {
  std::string source;
};

struct CUkern_st {
  const CUlib_st* library;
  std::string name;
  std::optional<absl::StatusOr<sluice::gpu_sim::Function>> compiled;  // At its first launch with arithmetic.
};

namespace sluice::gpu_sim {
namespace {

// As the back end's cache, these outlive a simulation.
std::list<CUlib_st> libraries;
std::list<CUkern_st> kernels;

absl::StatusOr<Function> FunctionAt(const void* address) {
  if (OwnFunctions().contains(address)) return OwnFunctions().at(address).function;
  for (CUkern_st& kernel : kernels) {
    if (&kernel != address) continue;
    if (!kernel.compiled) kernel.compiled = CompileFunction(kernel.library->source, kernel.name);
    return *kernel.compiled;
  }
  return absl::NotFoundError("there is no such kernel");
}

std::function<void()> Execution(Machine& machine, const std::string& name, const void* address, dim3 grid,
                                dim3 block, const void* arguments) {
  const absl::StatusOr<Function> function = FunctionAt(address);
  if (!function.ok()) {
    machine.Report(FaultKind::kMisuse, name, ": ", function.status().message());
    return nullptr;
  }
  const auto* bytes = static_cast<const char*>(arguments);
  return [=, &machine, frozen = std::vector<char>(bytes, bytes + function->argument_bytes)] {
    const bool backwards = machine.Random(2) == 1;
    const absl::Status status =
        RunGrid(grid.x, static_cast<int>(block.x), backwards, [&] { function->run_thread(frozen.data()); });
    if (!status.ok()) machine.Report(FaultKind::kMisuse, name, ": ", status.message());
  };
}

}  // namespace
}  // namespace sluice::gpu_sim

using sluice::gpu_sim::Call;

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* /*jit_options*/,
                                void** /*jit_values*/, unsigned /*jit_count*/, cudaLibraryOption* /*options*/,
                                void** /*values*/, unsigned /*count*/) {
  const Call machine;
  machine->Stall(machine->CurrentGpu("cudaLibraryLoadData"), "cudaLibraryLoadData");
  *library = &sluice::gpu_sim::libraries.emplace_back(static_cast<const char*>(code));
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  const Call machine;
  *kernel = &sluice::gpu_sim::kernels.emplace_back(library, name);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  const Call machine;
  machine->Load(machine->CurrentGpu("cudaFuncGetAttributes"), function, "a kernel");
  *attributes = {};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                             size_t shared_bytes, cudaStream_t stream) {
  const auto* op = sluice::gpu_sim::OpScope::Current();
  const bool one_dimension = grid.y * grid.z * block.y * block.z == 1;
  if (!one_dimension || shared_bytes != 0) return cudaErrorNotSupported;
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  const Call machine;
  // Outside an op this is part of a trial run, whose results are seldom read.
  if (op == nullptr) {
    sluice::gpu_sim::Work trial{.name = "a trial"};
    if (machine->options().computes_trials) {
      trial.compute = sluice::gpu_sim::Execution(*machine, trial.name, function, grid, block, parameters[0]);
      trial.trial_microseconds = 10;
    }
    machine->Submit(sluice::gpu_sim::TimelineOf(stream), std::move(trial));
    return cudaSuccess;
  }
  machine->launched().insert(function);
  machine->Load(machine->CurrentGpu(op->name), function, "a kernel");
  sluice::gpu_sim::Work work{.name = op->name, .accesses = op->operands};
  if (machine->options().arithmetic) {
    work.compute = sluice::gpu_sim::Execution(*machine, op->name, function, grid, block, parameters[0]);
  }
  machine->Submit(sluice::gpu_sim::TimelineOf(stream), std::move(work));
  return cudaSuccess;
}
