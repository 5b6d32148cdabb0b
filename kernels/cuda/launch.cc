#include "kernels/cuda/launch.h"

#include <algorithm>
#include <climits>

namespace sluice::cuda {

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

absl::Status TryOut(const Preparation& preparation, const Launcher& launcher) {
  const KernelSpec& spec = preparation.spec;
  // The inputs share one stretch of zeros. The workspace and the outputs follow.
  int64_t input_bytes = 0;
  for (const TensorType& input : spec.inputs) input_bytes = std::max(input_bytes, input.bytes());
  std::vector<int64_t> offsets = {RoundUp(input_bytes, kBufferAlignment)};
  const auto reserve = [&](int64_t bytes) {
    offsets.push_back(offsets.back() + RoundUp(bytes, kBufferAlignment));
  };
  reserve(preparation.workspace_bytes);
  for (const TensorType& output : spec.outputs) reserve(output.bytes());

  void* memory = nullptr;
  RETURN_IF_ERROR(Check(cudaMalloc(&memory, offsets.back()),
                        absl::StrCat("allocating ", FormatBytes(offsets.back()), " for a trial run")));
  const Owned<char*, cudaFree> scratch(static_cast<char*>(memory));
  const std::vector<void*> inputs(spec.inputs.size(), memory);
  std::vector<void*> outputs(spec.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = scratch.get() + offsets[i + 1];

  RETURN_IF_ERROR(preparation.stream.Zero(memory, input_bytes));
  absl::Status status = launcher(preparation.stream, {inputs, outputs, scratch.get() + offsets[0]});
  status.Update(preparation.stream.Synchronize());
  return status;
}

bool HasEmptyInput(const KernelSpec& spec) {
  return std::ranges::any_of(spec.inputs, [](const TensorType& input) { return input.size() == 0; });
}

Launcher ZeroOutput(const KernelSpec& spec) {
  return [bytes = spec.outputs[0].bytes()](CudaStream& stream, const KernelArgs& args) {
    return stream.Zero(args.outputs[0], bytes);
  };
}

absl::StatusOr<IndexMap> MakeIndexMap(const std::vector<int64_t>& sizes, const Strides& strides) {
  if (sizes.size() > IndexMap::kMaxLoops) {
    return Invalid("this op needs ", sizes.size(), " nested loops, ", ToString(sizes),
                   ", and on a GPU it may have ", IndexMap::kMaxLoops);
  }
  IndexMap map{.loops = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, map.sizes);
  std::ranges::copy(strides, map.strides);
  return map;
}

}  // namespace sluice::cuda
