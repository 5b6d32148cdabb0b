#include <algorithm>
#include <type_traits>

#include "kernels/cuda/ops.h"
#include "kernels/indexing.h"

namespace sluice::cuda {
namespace {

// Sees each element as a run of words, so that two kernels serve all element types.
template <typename Word>
absl::StatusOr<Launcher> CopyWords(TensorType box, TensorType whole, Shape starts, bool into_whole) {
  const int64_t words = SizeOf(box.dtype) / static_cast<int64_t>(sizeof(Word));
  for (TensorType* type : {&box, &whole}) {
    std::vector<int64_t> order = type->layout.Order(type->shape.size());
    order.push_back(type->rank());
    type->layout = Layout(order);
    type->shape.push_back(words);
  }
  starts.push_back(0);
  const BoxLoops place = LoopsOverBox(box, whole, starts);
  const Strides& strides = place.loops.strides[0];
  const auto aligned = [](int64_t offset) { return offset % kWideLanes == 0; };
  const bool rows_are_aligned = strides.back() == 1 && aligned(place.offset) &&
                                std::all_of(strides.begin(), strides.end() - 1, aligned);
  const int lanes = rows_are_aligned ? LanesFor(place.loops.sizes.back()) : 1;

  CopyBox<Word> kernel{.count = box.size(), .into_whole = into_whole};
  ASSIGN_OR_RETURN(kernel.offset_in_whole, MakeIndexMap(place.loops.sizes, strides));
  return [kernel, lanes, offset = place.offset](CudaStream& stream, const KernelArgs& args) mutable {
    kernel.input = Operand<Word>(args.inputs, 0, kernel.into_whole ? 0 : offset);
    kernel.output = Operand<Word>(args.outputs, 0, kernel.into_whole ? offset : 0);
    return LaunchLanes(lanes, kernel, BlocksFor(kernel.count, lanes), stream);
  };
}

absl::StatusOr<Launcher> PrepareCopy(const TensorType& box, const TensorType& whole, const Shape& starts,
                                     bool into_whole) {
  const auto prepare = SizeOf(box.dtype) % 4 == 0 ? CopyWords<uint32_t> : CopyWords<uint8_t>;
  return prepare(box, whole, starts, into_whole);
}

template <typename Generator>
Launcher Generate(Generator kernel) {
  return [kernel](CudaStream& stream, const KernelArgs& args) mutable {
    if constexpr (std::is_same_v<Generator, Random>) kernel.step = Operand<int64_t>(args.inputs, 0);
    kernel.output = static_cast<decltype(kernel.output)>(args.outputs[0]);
    return Launch(kernel, BlocksFor(kernel.count), stream);
  };
}

}  // namespace

absl::StatusOr<Launcher> PrepareSlice(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return PrepareCopy(spec.outputs[0], spec.inputs[0], spec.attrs.Ints("starts"), /*into_whole=*/false);
}

absl::StatusOr<Launcher> PreparePad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  ASSIGN_OR_RETURN(Launcher copy, PrepareCopy(spec.inputs[0], spec.outputs[0], spec.attrs.Ints("starts"),
                                              /*into_whole=*/true));
  return [zero = ZeroOutput(spec), copy](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(zero(stream, args));
    return copy(stream, args);
  };
}

absl::StatusOr<Launcher> PrepareConcat(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const std::vector<Shape> starts = StartsOfParts(spec);
  std::vector<Launcher> copies(starts.size());
  for (size_t i = 0; i < copies.size(); ++i) {
    ASSIGN_OR_RETURN(copies[i], PrepareCopy(spec.inputs[i], spec.outputs[0], starts[i], /*into_whole=*/true));
  }
  return [copies](CudaStream& stream, const KernelArgs& args) {
    for (size_t i = 0; i < copies.size(); ++i)
      RETURN_IF_ERROR(copies[i](stream, {args.inputs.subspan(i, 1), args.outputs}));
    return absl::OkStatus();
  };
}

absl::StatusOr<Launcher> PrepareIota(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  Strides steps(spec.outputs[0].shape.size());
  steps[spec.attrs.Int("axis")] = 1;
  const LoopNest nest = CollapseLoops(spec.outputs[0], {steps});
  Iota kernel{.count = nest.size(), .start = spec.attrs.Int("start")};
  ASSIGN_OR_RETURN(kernel.index_on_axis, MakeIndexMap(nest.sizes, nest.strides[0]));
  return Generate(kernel);
}

absl::StatusOr<Launcher> PrepareRandom(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const BoxLoops place =
      LoopsOverBox(spec.outputs[0], {DType::kF32, spec.attrs.Ints("whole_shape")}, spec.attrs.Ints("starts"));
  Random kernel{.count = place.loops.size(),
                .key = static_cast<uint64_t>(spec.attrs.Int("key")),
                .first_index = place.offset,
                .normal = spec.attrs.Int("normal") != 0};
  ASSIGN_OR_RETURN(kernel.offset_in_whole, MakeIndexMap(place.loops.sizes, place.loops.strides[0]));
  return Generate(kernel);
}

}  // namespace sluice::cuda
