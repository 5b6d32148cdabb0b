#include "kernels/cuda/runtime/launch.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "kernels/cuda/switches.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

bool CountsFit(const KernelSpec& spec, int pack_bytes) {
  const auto fits = [&](const TensorType& type) { return type.bytes() / pack_bytes <= kMostPacks; };
  return std::ranges::all_of(spec.inputs, fits) && std::ranges::all_of(spec.outputs, fits);
}

}  // namespace

int LanesFor(const KernelSpec& spec, DType dtype, int64_t row_length) {
  const int lanes = WideLanesOf(dtype);
  return Enabled(Optimization::kWideAccess) && row_length % lanes == 0 && CountsFit(spec, kWideBytes) ? lanes
                                                                                                      : 1;
}

int ByteLanesFor(const KernelSpec& spec, int64_t bytes) {
  if (const int wide = LanesFor(spec, DType::kU8, bytes); wide > 1) return wide;
  for (const int lanes : {4, 2}) {
    if (bytes % lanes == 0 && CountsFit(spec, lanes)) return lanes;
  }
  return 1;
}

absl::StatusOr<unsigned*> ArrivalCounts(const Preparation& preparation) {
  Memory& counts = preparation.stream.arrival_counts();
  if (counts == nullptr) {
    ASSIGN_OR_RETURN(Memory fresh, preparation.device->Allocate(kArrivalBytes, MemoryKind::kDevice));
    RETURN_IF_ERROR(preparation.stream.Zero(fresh.get(), kArrivalBytes));
    RETURN_IF_ERROR(preparation.stream.Synchronize());
    counts = std::move(fresh);
  }
  return static_cast<unsigned*>(counts.get());
}

absl::Status LaunchFunction(const void* function, const void* arguments, int64_t blocks,
                            const CudaStream& stream) {
  if (blocks == 0) return absl::OkStatus();
  if (blocks > INT_MAX) return Failed("a kernel needs ", blocks, " blocks, and CUDA allows ", INT_MAX);
  void* parameters[] = {const_cast<void*>(arguments)};
  return Check(cudaLaunchKernel(function, dim3(blocks), dim3(kBlockThreads), parameters, 0, stream.get()),
               "cudaLaunchKernel");
}

absl::Status LoadFunction(const void* function) {
  cudaFuncAttributes attributes{};
  return Check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
}

absl::Status LoadOwnKernels() {
#define SLUICE_ENTRY(Arguments, lanes) EntryOf<Arguments, lanes>(),
  for (const void* function : {SLUICE_CUDA_KERNELS(SLUICE_ENTRY)}) RETURN_IF_ERROR(LoadFunction(function));
#undef SLUICE_ENTRY
  return absl::OkStatus();
}

bool HasEmptyInput(const KernelSpec& spec) {
  return std::ranges::any_of(spec.inputs, [](const TensorType& input) { return input.size() == 0; });
}

Launcher ZeroOutputs(const KernelSpec& spec) {
  return [outputs = spec.outputs](CudaStream& stream, const KernelArgs& args) {
    for (size_t i = 0; i < outputs.size(); ++i)
      RETURN_IF_ERROR(stream.Zero(args.outputs[i], outputs[i].bytes()));
    return absl::OkStatus();
  };
}

int64_t GrainOf(const BoxLoops& box) {
  const Strides& strides = box.loops.strides[0];
  if (strides.back() != 1) return 1;
  return std::accumulate(strides.begin(), strides.end() - 1, std::gcd(box.offset, box.loops.sizes.back()),
                         std::gcd<int64_t, int64_t>);
}

BoxLoops InPacks(BoxLoops box, int lanes) {
  box.offset /= lanes;
  box.loops.sizes.back() /= lanes;
  Strides& strides = box.loops.strides[0];
  for (size_t loop = 0; loop + 1 < strides.size(); ++loop) strides[loop] /= lanes;
  return box;
}

absl::StatusOr<IndexMap> MakeIndexMap(const std::vector<int64_t>& sizes, const Strides& strides) {
  if (sizes.size() > IndexMap::kMaxLoops) {
    return Invalid("this op needs ", sizes.size(), " nested loops, ", ToString(sizes),
                   ", and on a GPU it may have ", IndexMap::kMaxLoops);
  }
  IndexMap map{.loops = static_cast<int>(sizes.size())};
  std::ranges::transform(sizes, map.sizes, DivisorOf);
  std::ranges::copy(strides, map.strides);
  return map;
}

}  // namespace sluice::cuda
