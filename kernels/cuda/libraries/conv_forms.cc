#include "kernels/cuda/libraries/conv_forms.h"

#include <algorithm>

#include "core/ops/ops.h"
#include "kernels/cuda/conv_sizes.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

void* After(void* address, int64_t bytes) { return static_cast<char*>(address) + bytes; }

// The arguments for the part that begins with sample `first`, but for a weight gradient's result.
struct PartOperands {
  PartOperands(const KernelSpec& whole, const KernelArgs& args, int64_t first)
      : inputs(args.inputs.begin(), args.inputs.end()), output(args.outputs[0]) {
    const int64_t batch = whole.inputs[0].shape[0];
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (IsImages(whole, i)) inputs[i] = After(inputs[i], whole.inputs[i].bytes() / batch * first);
    }
    if (!IsWeightGradient(whole)) output = After(output, whole.outputs[0].bytes() / batch * first);
  }

  std::vector<void*> inputs;
  void* output;
};

absl::StatusOr<Launcher> PrepareProductOfPatches(const Preparation& preparation, const TensorType& weight) {
  const KernelSpec& spec = preparation.spec;
  const TensorType& x = spec.inputs[0];
  const bool gradient = IsWeightGradient(spec);
  // Channels-last, the images are [patch rows, rows of a patch, patch columns, a patch's row].
  const Shape blocks{x.shape[0] * x.shape[2] / weight.shape[2], weight.shape[2], x.shape[3] / weight.shape[3],
                     weight.shape[3] * x.shape[1]};
  const TensorType patches{x.dtype, {blocks[0] * blocks[2], blocks[1] * blocks[3]}};
  const TensorType filters{weight.dtype, {weight.shape[0], patches.shape[1]}};
  const TensorType responses{x.dtype, {patches.shape[0], weight.shape[0]}};
  const KernelSpec product{&ops::kMatMul,
                           ops::MatMulAttrs{{gradient, !gradient}, spec.attrs.As<ops::Rounding>()},
                           {gradient ? responses : patches, gradient ? patches : filters},
                           {gradient ? filters : responses}};
  const int64_t kept = RoundUp(patches.bytes(), kBufferAlignment);
  ASSIGN_OR_RETURN(const Launcher cut,
                   PrepareSum(preparation, {{x.dtype, blocks}}, {x.dtype, blocks, Layout({0, 2, 1, 3})}));
  ASSIGN_OR_RETURN(const Launcher multiply, PrepareMatMul(preparation.For(product, kept)));
  return [=](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(cut(stream, {args.inputs.first(1), {&args.workspace, 1}}));
    void* factors[] = {args.workspace, args.inputs[1]};
    if (gradient) std::swap(factors[0], factors[1]);
    return multiply(stream, {factors, args.outputs, After(args.workspace, kept)});
  };
}

}  // namespace

absl::StatusOr<Launcher> PrepareInParts(const Preparation& preparation, Preparer prepare) {
  const KernelSpec& spec = preparation.spec;
  const int64_t batch = spec.inputs[0].shape[0];
  const int64_t samples = SamplesInPart(spec);
  const int64_t parts = CeilDiv(batch, samples);
  const int64_t kept = KeptForPart(spec);
  LogChoice(spec, absl::StrCat("goes in ", parts, " parts of at most ", samples, " samples"));
  const KernelSpec full = PartOfBatch(spec, samples);
  const KernelSpec rest = PartOfBatch(spec, batch - (parts - 1) * samples);
  ASSIGN_OR_RETURN(const Launcher run_full, prepare(preparation.For(full, parts * kept)));
  ASSIGN_OR_RETURN(const Launcher run_rest, prepare(preparation.For(rest, parts * kept)));
  Launcher add_up;
  if (IsWeightGradient(spec)) {
    ASSIGN_OR_RETURN(add_up, PrepareSum(preparation, std::vector(parts, full.outputs[0]), spec.outputs[0]));
  }
  return [=, spec = spec](CudaStream& stream, const KernelArgs& args) {
    std::vector<void*> results(parts);
    for (int64_t part = 0; part < parts; ++part) {
      const PartOperands operands(spec, args, part * samples);
      results[part] = add_up ? After(args.workspace, part * kept) : operands.output;
      RETURN_IF_ERROR((part + 1 < parts ? run_full : run_rest)(
          stream, {operands.inputs, {&results[part], 1}, After(args.workspace, parts * kept)}));
    }
    return add_up ? add_up(stream, {results, args.outputs}) : absl::OkStatus();
  };
}

std::optional<Candidate> ProductOfPatches(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const TensorType& x = spec.inputs[0];
  const ops::ConvAttrs& attrs = spec.attrs.As<ops::ConvAttrs>();
  if (spec.op == &ops::kConvGradInput || attrs.groups > 1 || PaddedSize(spec, x) == x.size())
    return std::nullopt;
  const TensorType& weight = WeightOf(spec);
  const Shape window{weight.shape[2], weight.shape[3]};
  const bool tiles = attrs.strides == window && attrs.pads == Shape{0, 0} && attrs.dilations == Shape{1, 1} &&
                     x.shape[2] % window[0] == 0 && x.shape[3] % window[1] == 0;
  const auto aligned = [&](int64_t row) { return row % WideLanesOf(x.dtype) == 0; };
  if (!tiles || !aligned(weight.shape[0]) || !aligned(weight.size() / weight.shape[0])) return std::nullopt;
  return Candidate{"a matrix product of the patches",
                   [preparation, weight] { return PrepareProductOfPatches(preparation, weight); }};
}

}  // namespace sluice::cuda
