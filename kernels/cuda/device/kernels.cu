// An entry point for each of our kernels.
#include "kernels/cuda/device/attention.cuh"
#include "kernels/cuda/device/attention_aids.cuh"
#include "kernels/cuda/device/attention_few_queries.cuh"
#include "kernels/cuda/device/batch_norm.cuh"
#include "kernels/cuda/device/cross_entropy.cuh"
#include "kernels/cuda/device/grid_sample.cuh"
#include "kernels/cuda/device/grouped_matmul.cuh"
#include "kernels/cuda/device/indexing.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/movement.cuh"
#include "kernels/cuda/device/norm.cuh"
#include "kernels/cuda/device/pool.cuh"
#include "kernels/cuda/device/problem_lists.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/rotate.cuh"
#include "kernels/cuda/device/upsample.cuh"

namespace sluice::cuda {

// The blocks that must fit on a multiprocessor at once, or 0 to let ptxas choose. Sums have just two there,
// so they gain nothing from the spills with which it would make room for more.
template <typename Arguments>
constexpr int kResidentBlocks = 0;
template <typename Arguments>
  requires requires(Arguments arguments) { arguments.meeting; }
constexpr int kResidentBlocks<Arguments> = 2;
template <>
constexpr int kResidentBlocks<NormalizeRowsGradient> = 1;
template <>
constexpr int kResidentBlocks<AttentionKeyGrad> = 1;
template <>
constexpr int kResidentBlocks<SortChoices> = 1;
#if __CUDA_ARCH__ == 1000
// For sm_100 it would spill a word or two of these to make room for one more block.
template <Sampler kSampler>
constexpr int kResidentBlocks<SampleGridGrad<kSampler>> = 2;
#endif

// Without __grid_constant__, each thread would copy tables in the arguments to its stack.
template <typename Arguments, int kLanes>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<Arguments>)
    Entry(const __grid_constant__ Arguments arguments) {
  Run<kLanes>(arguments);
}

template <typename Arguments, int kLanes>
const void* EntryOf() {
  return reinterpret_cast<const void*>(&Entry<Arguments, kLanes>);
}

#define SLUICE_INSTANTIATE(Arguments, lanes) template const void* EntryOf<Arguments, lanes>();
SLUICE_CUDA_KERNELS(SLUICE_INSTANTIATE)

}  // namespace sluice::cuda
