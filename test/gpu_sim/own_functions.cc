// Takes the place of nvcc's object file.
#include <map>

#include "test/gpu_sim/cpu_functions.h"

// The shim must come after the libraries' headers and before the kernels.
#include "test/gpu_sim/cuda_shim.h"

#include "kernels/cuda/device/kernels.cu"  // NOLINT(bugprone-suspicious-include)

namespace sluice::cuda {
namespace {

#define SLUICE_ROW(Arguments, lanes) \
  {EntryOf<Arguments, lanes>(), gpu_sim::OnCpu<Entry<Arguments, lanes>>(Entry<Arguments, lanes>)},
std::map<const void*, gpu_sim::Function> AllKernels() { return {SLUICE_CUDA_KERNELS(SLUICE_ROW)}; }

}  // namespace
}  // namespace sluice::cuda

namespace sluice::gpu_sim {

std::optional<Function> FindOwnFunction(const void* entry) {
  static const auto kernels = cuda::AllKernels();
  const auto found = kernels.find(entry);
  if (found == kernels.end()) return std::nullopt;
  return found->second;
}

}  // namespace sluice::gpu_sim
