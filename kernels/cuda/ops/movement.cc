#include <type_traits>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/indexing.h"

namespace sluice::cuda {
namespace {

// Sees each element as a run of bytes, so that one kernel serves all element types.
absl::StatusOr<Launcher> PrepareCopy(const KernelSpec& spec, TensorType box, TensorType whole, Shape starts,
                                     bool into_whole) {
  for (TensorType* type : {&box, &whole}) {
    std::vector<int64_t> order = type->layout.Order(type->shape.size());
    order.push_back(type->rank());
    type->layout = Layout(order);
    type->shape.push_back(SizeOf(type->dtype));
  }
  starts.push_back(0);
  const BoxLoops bytes = LoopsOverBox(box, whole, starts);
  const int lanes = ByteLanesFor(spec, GrainOf(bytes));
  const LoopNest packs = InPacks(bytes, lanes).loops;

  CopyBox kernel{.packs = packs.size(), .into_whole = into_whole};
  ASSIGN_OR_RETURN(kernel.offset_in_whole, MakeIndexMap(packs.sizes, packs.strides[0]));
  return [kernel, function = EntryAmong<CopyBox, 1, 2, 4, kWideBytes>(lanes), offset = bytes.offset](
             CudaStream& stream, const KernelArgs& args) mutable {
    kernel.input = Operand<char>(args.inputs, 0, kernel.into_whole ? 0 : offset);
    kernel.output = Operand<char>(args.outputs, 0, kernel.into_whole ? offset : 0);
    return LaunchFunction(function, &kernel, BlocksFor(kernel.packs), stream);
  };
}

template <typename Generator>
Launcher Generate(Generator kernel, const void* function) {
  return [kernel, function](CudaStream& stream, const KernelArgs& args) mutable {
    if constexpr (std::is_same_v<Generator, Random>) kernel.step = Operand<int64_t>(args.inputs, 0);
    kernel.output = static_cast<decltype(kernel.output)>(args.outputs[0]);
    return LaunchFunction(function, &kernel, BlocksFor(kernel.count), stream);
  };
}

absl::StatusOr<Launcher> PrepareSlice(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  return PrepareCopy(spec, spec.outputs[0], spec.inputs[0], spec.attrs.As<ops::BoxAttrs>().starts,
                     /*into_whole=*/false);
}

absl::StatusOr<Launcher> PreparePad(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  ASSIGN_OR_RETURN(Launcher copy,
                   PrepareCopy(spec, spec.inputs[0], spec.outputs[0], spec.attrs.As<ops::BoxAttrs>().starts,
                               /*into_whole=*/true));
  return [zero = ZeroOutputs(spec), copy](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(zero(stream, args));
    return copy(stream, args);
  };
}

absl::StatusOr<Launcher> PrepareConcat(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const std::vector<Shape> starts = StartsOfParts(spec);
  std::vector<Launcher> copies(starts.size());
  for (size_t i = 0; i < copies.size(); ++i) {
    ASSIGN_OR_RETURN(copies[i],
                     PrepareCopy(spec, spec.inputs[i], spec.outputs[0], starts[i], /*into_whole=*/true));
  }
  return [copies](CudaStream& stream, const KernelArgs& args) {
    for (size_t i = 0; i < copies.size(); ++i)
      RETURN_IF_ERROR(copies[i](stream, {args.inputs.subspan(i, 1), args.outputs}));
    return absl::OkStatus();
  };
}

absl::StatusOr<Launcher> PrepareIota(const Preparation& preparation) {
  const auto [nest, start] = IotaLoops(preparation.spec);
  Iota kernel{.count = nest.size(), .start = start};
  ASSIGN_OR_RETURN(kernel.index_on_axis, MakeIndexMap(nest.sizes, nest.strides[0]));
  return Generate(kernel, EntryOf<Iota, 1>());
}

absl::StatusOr<Launcher> PrepareRandom(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const BoxLoops elements = RandomLoops(spec);
  const int lanes = LanesFor(spec, DType::kF32, GrainOf(elements));
  const BoxLoops place = InPacks(elements, lanes);
  Random kernel{.count = place.loops.size(),
                .key = spec.attrs.As<ops::RandomAttrs>().key,
                .first_index = place.offset,
                .normal = spec.attrs.As<ops::RandomAttrs>().normal};
  ASSIGN_OR_RETURN(kernel.offset_in_whole, MakeIndexMap(place.loops.sizes, place.loops.strides[0]));
  return Generate(kernel, EntryAmong<Random, 1, kWideLanes>(lanes));
}

const KernelEntry kSliceEntry(ops::kSlice, PrepareSlice);
const KernelEntry kPadEntry(ops::kPad, PreparePad);
const KernelEntry kConcatEntry(ops::kConcat, PrepareConcat);
const KernelEntry kIotaEntry(ops::kIota, PrepareIota);
const KernelEntry kRandomEntry(ops::kRandom, PrepareRandom);

}  // namespace
}  // namespace sluice::cuda
