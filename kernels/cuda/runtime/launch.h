// What every op's preparation shares.
#pragma once

#include <functional>

#include "core/backend/device.h"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/place.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {

// A prepared op. It only queues work on the stream.
using Launcher = std::function<absl::Status(CudaStream&, const KernelArgs&)>;

struct Preparation {
  const KernelSpec& spec;
  CudaStream& stream;
  int64_t workspace_bytes = 0;
  int architecture = 0;  // 90 for sm_90.
  Device* device = nullptr;
  std::string_view gpu;  // Its model's name.

  // For a part of this kernel, which leaves `kept` bytes of the workspace alone.
  Preparation For(const KernelSpec& part, int64_t kept = 0) const {
    return {part, stream, workspace_bytes - kept, architecture, device, gpu};
  }
};

using Preparer = absl::StatusOr<Launcher> (*)(const Preparation&);

// Queues a __global__ function or cudaKernel_t whose one parameter is a copy of `*arguments`.
absl::Status LaunchFunction(const void* function, const void* arguments, int64_t blocks,
                            const CudaStream& stream);

template <typename Arguments>
absl::Status Launch(const Arguments& arguments, int64_t blocks, const CudaStream& stream) {
  return LaunchFunction(EntryOf<Arguments, 1>(), &arguments, blocks, stream);
}

// The one for `lanes`, of the widths for which the kernel is compiled.
template <typename Arguments, int... kLanes>
const void* EntryAmong(int lanes) {
  const void* function = nullptr;
  ((function = lanes == kLanes ? EntryOf<Arguments, kLanes>() : function), ...);
  return function;
}

// For a kernel with SLUICE_FLOAT_WIDTHS.
template <typename Arguments>
absl::Status LaunchLanes(int lanes, const Arguments& arguments, int64_t blocks, const CudaStream& stream) {
  return LaunchFunction(EntryAmong<Arguments, 1, kWideLanes, kWideHalves>(lanes), &arguments, blocks, stream);
}

// The lanes of a wide pack if each row is whole packs, and 32 bits can count those of the op's largest
// operand. Otherwise 1.
int LanesFor(const KernelSpec& spec, DType dtype, int64_t row_length);
// Likewise for kernels with SLUICE_BYTE_WIDTHS: the most bytes of which `bytes` is a multiple.
int ByteLanesFor(const KernelSpec& spec, int64_t bytes);

// For a thread for every `each` items.
constexpr int64_t BlocksFor(int64_t items, int each = 1) {
  return CeilDiv(items, int64_t{kBlockThreads} * each);
}

// Meeting::arrived. Launches on one stream never overlap, so they all share it.
absl::StatusOr<unsigned*> ArrivalCounts(const Preparation& preparation);

// CUDA loads a kernel's code at its first use, and that waits for all that is running: behind a collective
// it may wait for ever. These get it over with, as a trial run does for a library's kernel.
absl::Status LoadFunction(const void* function);
absl::Status LoadOwnKernels();

// For a product with no terms.
bool HasEmptyInput(const KernelSpec& spec);
Launcher ZeroOutputs(const KernelSpec& spec);

absl::StatusOr<IndexMap> MakeIndexMap(const std::vector<int64_t>& sizes, const Strides& strides);

// The greatest length of which the box's rows are made, and to which they are aligned in the whole.
int64_t GrainOf(const BoxLoops& box);
// Counts the box in packs. Its grain is a multiple of `lanes`.
BoxLoops InPacks(BoxLoops box, int lanes);

// Null for no place.
template <typename T = char>
T* AddressOf(const Place& place, const KernelArgs& args) {
  if (!place) return nullptr;
  void* start = place.kind == Place::Kind::kWorkspace
                    ? args.workspace
                    : (place.kind == Place::Kind::kInput ? args.inputs : args.outputs)[place.number];
  return reinterpret_cast<T*>(static_cast<char*>(start) + place.bytes);
}

// Element `offset` of an operand, or null if the op was not given that optional one.
template <typename T>
T* Operand(std::span<void* const> operands, size_t number, int64_t offset = 0) {
  return number < operands.size() ? static_cast<T*>(operands[number]) + offset : nullptr;
}

}  // namespace sluice::cuda
