// Takes the place of nvcc's object file.
#include <map>
#include <utility>

#include "test/gpu_sim/cpu_functions.h"

// The shim must come after the libraries' headers and before the kernels.
#include "test/gpu_sim/cuda_shim.h"

// One thread runs at a time.
// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
template <typename T>
void atomicAdd(T* address, T value) {
  *address += value;
}
template <typename T>
void atomicOr(T* address, T bits) {
  *address |= bits;
}
inline void atomicMax(unsigned* address, unsigned value) {
  if (value > *address) *address = value;
}
inline unsigned atomicInc(unsigned* address, unsigned most) {
  return std::exchange(*address, *address >= most ? 0 : *address + 1);
}
inline void __threadfence() {}
template <typename T>
T __ldcg(const T* address) {
  return *address;
}
inline int __popc(int bits) { return __builtin_popcount(bits); }
// NOLINTEND(readability-identifier-naming)

#include "kernels/cuda/device/kernels.cu"  // NOLINT(bugprone-suspicious-include)

namespace sluice::cuda {

// NOLINTBEGIN(bugprone-macro-parentheses): it is a type.
#define SLUICE_ROW(Arguments, lanes) \
  {EntryOf<Arguments, lanes>(),      \
   {#Arguments " by " #lanes, gpu_sim::OnCpu<Entry<Arguments, lanes>>(Entry<Arguments, lanes>)}},
// NOLINTEND(bugprone-macro-parentheses)
const std::map<const void*, gpu_sim::OwnFunction> kOwnFunctions = {SLUICE_CUDA_KERNELS(SLUICE_ROW)};

}  // namespace sluice::cuda

namespace sluice::gpu_sim {

const std::map<const void*, OwnFunction>& OwnFunctions() { return cuda::kOwnFunctions; }

}  // namespace sluice::gpu_sim
