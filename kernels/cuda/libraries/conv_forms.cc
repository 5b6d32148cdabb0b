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

absl::Status MoveBlocks(SpaceToDepth kernel, void* images, void* depths, CudaStream& stream) {
  kernel.images = static_cast<uint16_t*>(images);
  kernel.depths = static_cast<uint16_t*>(depths);
  return Launch(kernel, BlocksFor(kernel.count), stream);
}

absl::StatusOr<Launcher> PrepareConvolutionOfBlocks(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const ops::ConvAttrs& attrs = spec.attrs.As<ops::ConvAttrs>();
  const bool gradient = IsWeightGradient(spec);
  KernelSpec blocked = spec;
  blocked.attrs.As<ops::ConvAttrs>().strides = {1, 1};
  blocked.attrs.As<ops::ConvAttrs>().pads = {0, 0};
  Shape& x = blocked.inputs[0].shape;
  Shape& w = (gradient ? blocked.outputs[0] : blocked.inputs[1]).shape;
  x[1] = w[1] = RoundUp(x[1] * attrs.strides[0] * attrs.strides[1], kWideHalves);
  for (const size_t axis : {2, 3}) {
    w[axis] = CeilDiv(w[axis], attrs.strides[axis - 2]);
    x[axis] = (gradient ? spec.inputs[1] : spec.outputs[0]).shape[axis] + w[axis] - 1;
  }
  const auto mover = [&](const Shape& from, const Shape& to, const Shape& pads, bool back) {
    return SpaceToDepth{back,
                        ElementCount(to),
                        {DivisorOf(to[2]), DivisorOf(to[3]), DivisorOf(to[1])},
                        DivisorOf(from[1]),
                        DivisorOf(attrs.strides[1]),
                        attrs.strides[0],
                        from[2],
                        from[3],
                        pads[0],
                        pads[1]};
  };
  const SpaceToDepth images = mover(spec.inputs[0].shape, x, attrs.pads, false);
  const SpaceToDepth weights = mover(WeightOf(spec).shape, w, {0, 0}, gradient);
  const int64_t image_bytes = RoundUp(blocked.inputs[0].bytes(), kBufferAlignment);
  const int64_t kept = image_bytes + RoundUp(WeightOf(blocked).bytes(), kBufferAlignment);
  if (kept > preparation.workspace_bytes || images.count > attrs.most_elements)
    return Failed("its blocks are too large");
  ASSIGN_OR_RETURN(const Launcher convolve, KernelEntry::Find (*spec.op)(preparation.For(blocked, kept)));
  return [=](CudaStream& stream, const KernelArgs& args) {
    void* const filters = After(args.workspace, image_bytes);
    RETURN_IF_ERROR(MoveBlocks(images, args.inputs[0], args.workspace, stream));
    if (!gradient) RETURN_IF_ERROR(MoveBlocks(weights, args.inputs[1], filters, stream));
    void* const operands[] = {args.workspace, gradient ? args.inputs[1] : filters};
    RETURN_IF_ERROR(convolve(
        stream, {operands, gradient ? std::span(&filters, 1) : args.outputs, After(args.workspace, kept)}));
    return gradient ? MoveBlocks(weights, args.outputs[0], filters, stream) : absl::OkStatus();
  };
}

}  // namespace

std::optional<Candidate> ConvolutionOfBlocks(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const TensorType& x = spec.inputs[0];
  const ops::ConvAttrs& attrs = spec.attrs.As<ops::ConvAttrs>();
  const bool strided = attrs.strides != Shape{1, 1} && attrs.strides[0] < WeightOf(spec).shape[2] &&
                       attrs.dilations == Shape{1, 1};
  if (spec.op == &ops::kConvGradInput || attrs.groups > 1 || !strided || SizeOf(x.dtype) != 2 ||
      x.shape[1] >= kWideHalves)
    return std::nullopt;
  return Candidate{"a convolution of blocks of pixels",
                   [preparation] { return PrepareConvolutionOfBlocks(preparation); }};
}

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
