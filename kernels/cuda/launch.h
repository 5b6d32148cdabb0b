// What every op's preparation shares.
#pragma once

#include <functional>

#include "core/device.h"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/stream.h"
#include "kernels/iteration.h"

namespace sluice::cuda {

// A prepared op. It only queues work on the stream.
using Launcher = std::function<absl::Status(CudaStream&, const KernelArgs&)>;

struct Preparation {
  const KernelSpec& spec;
  CudaStream& stream;
  int64_t workspace_bytes = 0;
  int architecture = 0;  // 90 for sm_90.
};

// Queues a __global__ function or cudaKernel_t whose one parameter is a copy of `*arguments`.
absl::Status LaunchFunction(const void* function, const void* arguments, int64_t blocks,
                            const CudaStream& stream);

template <typename Arguments>
absl::Status Launch(const Arguments& arguments, int64_t blocks, const CudaStream& stream) {
  return LaunchFunction(EntryOf<Arguments, 1>(), &arguments, blocks, stream);
}

template <typename Arguments>
absl::Status LaunchLanes(int lanes, const Arguments& arguments, int64_t blocks, const CudaStream& stream) {
  const void* function = lanes == 1 ? EntryOf<Arguments, 1>() : EntryOf<Arguments, kWideLanes>();
  return LaunchFunction(function, &arguments, blocks, stream);
}

// For a thread for every `lanes` elements.
constexpr int64_t BlocksFor(int64_t elements, int lanes = 1) {
  return CeilDiv(elements, int64_t{kBlockThreads} * lanes);
}

// CUDA loads a kernel's code at its first use, and that waits for all that is running: behind a collective
// it may wait for ever. These get it over with.
absl::Status LoadFunction(const void* function);
absl::Status LoadOwnKernels();
// For a library's kernels, which only a launch loads. Runs on scratch memory, and waits.
absl::Status TryOut(const Preparation& preparation, const Launcher& launcher);

// For a product with no terms.
bool HasEmptyInput(const KernelSpec& spec);
Launcher ZeroOutput(const KernelSpec& spec);

absl::StatusOr<IndexMap> MakeIndexMap(const std::vector<int64_t>& sizes, const Strides& strides);

// Element `offset` of an operand, or null if the op was not given that optional one.
template <typename T>
T* Operand(std::span<void* const> operands, size_t number, int64_t offset = 0) {
  return number < operands.size() ? static_cast<T*>(operands[number]) + offset : nullptr;
}

}  // namespace sluice::cuda
