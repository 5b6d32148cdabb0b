#include "kernels/shared/indexing.h"

#include <algorithm>
#include <bit>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

// How many threads should share each of `lines` to keep a GPU busy: a power of two, at most `most`.
int64_t ThreadsPerLine(int64_t lines, int64_t most) {
  constexpr int64_t kBusyThreads = 32768;
  const int64_t wanted = std::min(kBusyThreads / std::max<int64_t>(lines, 1), most);
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(wanted, 1)));
}

ListedSlices SlicesOf(int64_t outer, int64_t listed, int64_t inner) {
  return {outer * listed * inner, DivisorOf(listed), DivisorOf(inner)};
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

// kWide lists the kernel's widths other than 1.
template <typename T, int... kWide>
Launcher Scatter(const KernelSpec& spec) {
  const TensorType& y = spec.outputs[0];
  const AroundAxis around = SplitAtAxis(spec, y);
  const int lanes = sizeof...(kWide) == 0 ? 1 : LanesFor(spec, y.dtype, around.inner);
  MergeMentions sort{.held = PlacesOf(spec, y), .listed = spec.inputs.end()[-2].size()};
  ScatterSlices<T> kernel{.slices = SlicesOf(around.outer, sort.listed, around.inner / lanes),
                          .places = around.size,
                          .update = UpdateOf(spec)};
  return [kernel, sort, bytes = y.bytes(), function = EntryAmong<ScatterSlices<T>, 1, kWide...>(lanes)](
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
    if (kernel.slices.packs == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(kernel.sorted, SortMentions(sort, args.workspace, stream));
    return LaunchFunction(function, &kernel, BlocksFor(kernel.slices.packs), stream);
  };
}

template <typename T>
Launcher CumSum(const KernelSpec& spec) {
  // A shorter segment is not worth reading twice.
  constexpr int64_t kLeastTerms = 16;
  RunningSums<T> kernel{.around = SplitAtAxis(spec, spec.inputs[0]),
                        .reverse = spec.attrs.As<ops::CumSumAttrs>().reverse};
  const int64_t lines = kernel.around.outer * kernel.around.inner;
  kernel.segments = static_cast<int>(
      ThreadsPerLine(lines, std::min<int64_t>(kernel.around.size / kLeastTerms, kBlockThreads)));
  return [kernel, lines](CudaStream& stream, const KernelArgs& args) mutable {
    kernel.x = Operand<T>(args.inputs, 0);
    kernel.y = Operand<T>(args.outputs, 0);
    return Launch(kernel, BlocksFor(lines * kernel.segments), stream);
  };
}

absl::StatusOr<Launcher> PrepareGather(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const AroundAxis around = SplitAtAxis(spec, spec.inputs[0]);
  const int64_t slice_bytes = around.inner * SizeOf(spec.inputs[0].dtype);
  const int lanes = ByteLanesFor(spec, slice_bytes);
  GatherSlices kernel{.slices = SlicesOf(around.outer, spec.inputs[1].size(), slice_bytes / lanes),
                      .held = PlacesOf(spec, spec.inputs[0])};
  return [kernel, function = EntryAmong<GatherSlices, 1, 2, 4, kWideBytes>(lanes)](
             CudaStream& stream, const KernelArgs& args) mutable {
    kernel.x = args.inputs[0];
    kernel.indices = Operand<int64_t>(args.inputs, 1);
    kernel.y = args.outputs[0];
    return LaunchFunction(function, &kernel, BlocksFor(kernel.slices.packs), stream);
  };
}

absl::StatusOr<Launcher> PrepareScatter(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return spec.outputs[0].dtype == DType::kF32 ? Scatter<float, kWideLanes>(spec) : Scatter<int64_t>(spec);
}

absl::StatusOr<Launcher> PrepareCumSum(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return spec.outputs[0].dtype == DType::kF32 ? CumSum<float>(spec) : CumSum<int64_t>(spec);
}

const KernelEntry kGatherEntry(ops::kGather, PrepareGather);
const KernelEntry kScatterEntry(ops::kScatter, PrepareScatter);
const KernelEntry kCumSumEntry(ops::kCumSum, PrepareCumSum);

}  // namespace
}  // namespace sluice::cuda
