#include "kernels/indexing.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

// How many threads should share each of `lines` to keep a GPU busy: a power of two, at most `most`.
int64_t ThreadsPerLine(int64_t lines, int64_t most) {
  constexpr int64_t kBusyThreads = 32768;
  const int64_t wanted = std::min(kBusyThreads / std::max<int64_t>(lines, 1), most);
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(wanted, 1)));
}

// Sees each slice as a run of words, so that three kernels serve all element types.
template <typename Word, int kLanes>
Launcher GatherWords(AroundAxis around, HeldPlaces held, int64_t slice_bytes, int64_t listed) {
  around.inner = slice_bytes / static_cast<int64_t>(sizeof(Word));
  return [=](CudaStream& stream, const KernelArgs& args) {
    const GatherSlices<Word> kernel{.around = around,
                                    .held = held,
                                    .listed = listed,
                                    .x = Operand<Word>(args.inputs, 0),
                                    .indices = Operand<int64_t>(args.inputs, 1),
                                    .y = Operand<Word>(args.outputs, 0)};
    return LaunchFunction(EntryOf<GatherSlices<Word>, kLanes>(), &kernel,
                          BlocksFor(around.outer * listed * around.inner, kLanes), stream);
  };
}

// Sorts to and fro between the halves of the workspace, and returns the one that has the result.
absl::StatusOr<const Mention*> SortMentions(MergeMentions pass, void* workspace, const CudaStream& stream) {
  for (int64_t half = 0; pass.runs == nullptr || pass.run < pass.listed; half = 1 - half) {
    pass.merged = static_cast<Mention*>(workspace) + half * pass.listed;
    RETURN_IF_ERROR(Launch(pass, BlocksFor(pass.listed), stream));
    pass.runs = pass.merged;
    pass.run *= MergeMentions::kFanIn;
  }
  return pass.runs;
}

template <typename T>
Launcher Scatter(const KernelSpec& spec) {
  const TensorType& y = spec.outputs[0];
  ScatterSlices<T> kernel{
      .around = SplitAtAxis(spec, y), .listed = spec.inputs.end()[-2].size(), .update = UpdateOf(spec)};
  MergeMentions sort{.held = PlacesOf(spec, y), .listed = kernel.listed};
  return [kernel, sort, bytes = y.bytes(), elements = spec.inputs.back().size()](
             CudaStream& stream, const KernelArgs& args) mutable -> absl::Status {
    const size_t inputs = args.inputs.size();
    sort.indices = Operand<int64_t>(args.inputs, inputs - 2);
    kernel.updates = Operand<T>(args.inputs, inputs - 1);
    kernel.y = Operand<T>(args.outputs, 0);
    if (inputs == 2) {
      RETURN_IF_ERROR(stream.Zero(kernel.y, bytes));
    } else if (args.inputs[0] != kernel.y) {
      RETURN_IF_ERROR(stream.Copy(kernel.y, args.inputs[0], bytes));
    }
    if (elements == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(kernel.sorted, SortMentions(sort, args.workspace, stream));
    return Launch(kernel, BlocksFor(elements), stream);
  };
}

template <typename T>
Launcher CumSum(const KernelSpec& spec) {
  // A shorter segment is not worth reading twice.
  constexpr int64_t kLeastTerms = 16;
  RunningSums<T> kernel{.around = SplitAtAxis(spec, spec.inputs[0]),
                        .reverse = spec.attrs.Int("reverse") != 0};
  const int64_t lines = kernel.around.outer * kernel.around.inner;
  kernel.segments = static_cast<int>(
      ThreadsPerLine(lines, std::min<int64_t>(kernel.around.size / kLeastTerms, kBlockThreads)));
  return [kernel, lines](CudaStream& stream, const KernelArgs& args) mutable {
    kernel.x = Operand<T>(args.inputs, 0);
    kernel.y = Operand<T>(args.outputs, 0);
    return Launch(kernel, BlocksFor(lines * kernel.segments), stream);
  };
}

}  // namespace

absl::StatusOr<Launcher> PrepareGather(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const AroundAxis around = SplitAtAxis(spec, spec.inputs[0]);
  const int64_t slice_bytes = around.inner * SizeOf(spec.inputs[0].dtype);
  const auto prepare = slice_bytes % 16 == 0  ? GatherWords<uint32_t, kWideLanes>
                       : slice_bytes % 4 == 0 ? GatherWords<uint32_t, 1>
                                              : GatherWords<uint8_t, 1>;
  return prepare(around, PlacesOf(spec, spec.inputs[0]), slice_bytes, spec.inputs[1].size());
}

absl::StatusOr<Launcher> PrepareScatter(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return spec.outputs[0].dtype == DType::kF32 ? Scatter<float>(spec) : Scatter<int64_t>(spec);
}

absl::StatusOr<Launcher> PrepareCumSum(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return spec.outputs[0].dtype == DType::kF32 ? CumSum<float>(spec) : CumSum<int64_t>(spec);
}

}  // namespace sluice::cuda
