// Convolutions through cuDNN's graph API. Sums are in f32, and f32 operands are rounded only with "tf32".
#include "kernels/cuda/libraries/conv.h"

#include <array>

#include "core/ops/ops.h"
#include "kernels/cuda/conv_sizes.h"
#include "kernels/cuda/libraries/conv_forms.h"
#include "kernels/cuda/libraries/cudnn_operations.h"
#include "kernels/cuda/libraries/epilogue.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

// The names that cuDNN gives to the parts of one of the three operations.
struct Direction {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t convolution;
  cudnnBackendAttributeName_t alpha;
  cudnnBackendAttributeName_t beta;
  std::array<cudnnBackendAttributeName_t, 3> tensors;  // The op's two inputs and its output.
};

constexpr Direction kForward{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
    {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}};
constexpr Direction kBackwardData{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
    {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX}};
constexpr Direction kBackwardFilter{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
    {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW}};

// Dimensions are always logical; the strides say channels-last.
OperationGraph::Form ChannelsLast(DType dtype, const Shape& shape) {
  return OperationGraph::Form::Of({dtype, shape, Layout::ChannelsLast(4)});
}

// There is no attribute for groups: cuDNN divides the image's channels by the weight's.
Descriptor DescribeConvolution(const ops::ConvAttrs& attrs) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, attrs.strides)
      .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, attrs.pads)
      .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, attrs.pads)
      .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, attrs.dilations);
}

// The residual comes before the bias, since that is the graph which cuDNN has compiled engines for.
absl::StatusOr<std::vector<Candidate>> EnginesFor(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const Epilogue epilogue(spec);
  OperationGraph graph(preparation);
  const OperationGraph::Form form = ChannelsLast(spec.outputs[0].dtype, spec.outputs[0].shape);
  const auto result = [&](bool last) {
    return last ? graph.Output(0, form) : graph.Virtual(form.As(DType::kF32));
  };

  OperationGraph::Tensor y = result(epilogue.empty());
  AddConvolution(graph, spec, {Place::Kind::kInput, 0}, {Place::Kind::kInput, 1}, y);
  if (epilogue.residual)
    y = graph.Pointwise(CUDNN_POINTWISE_ADD, {y, graph.Input(Epilogue::kResidual, form)});
  if (epilogue.bias) {
    const OperationGraph::Tensor bias =
        graph.Input(Epilogue::kBias, ChannelsLast(form.dtype, {1, form.shape[1], 1, 1}));
    y = graph.Pointwise(CUDNN_POINTWISE_ADD, {y, bias}, result(!epilogue.relu));
  }
  if (epilogue.relu) graph.Pointwise(CUDNN_POINTWISE_RELU_FWD, {y}, result(true));
  return graph.Engines();
}

absl::StatusOr<Launcher> FindEngine(const Preparation& preparation) {
  ASSIGN_OR_RETURN(std::vector<Candidate> engines, EnginesFor(preparation));
  for (const auto other_form : {ProductOfPatches, ConvolutionOfBlocks}) {
    if (const std::optional<Candidate> candidate = other_form(preparation))
      engines.insert(engines.begin(), *candidate);
  }
  absl::StatusOr<Launcher> launcher = Fastest(preparation, CudnnName(), std::move(engines), std::nullopt);
  if (IsFinal(launcher.status())) return launcher;
  return Annotate(absl::StrCat("cuDNN has no deterministic ", NameOf(preparation.spec.inputs[0].dtype),
                               " engine for this convolution within ",
                               FormatBytes(preparation.workspace_bytes), " of workspace"),
                  launcher.status());
}

// cuDNN lacks engines from 16-bit operands to an f32 result, so that goes by way of the workspace.
absl::StatusOr<Launcher> ConvolveAndWiden(const Preparation& preparation) {
  KernelSpec narrow = preparation.spec;
  TensorType& result = narrow.outputs[0];
  result.dtype = narrow.inputs[0].dtype;
  const int64_t kept = RoundUp(result.bytes(), kBufferAlignment);
  ASSIGN_OR_RETURN(const Launcher convolve, FindEngine(preparation.For(narrow, kept)));
  ASSIGN_OR_RETURN(const Launcher widen, PrepareSum(preparation, {result}, preparation.spec.outputs[0]));
  return [=](CudaStream& stream, const KernelArgs& args) {
    void* const rounded[] = {args.workspace};
    RETURN_IF_ERROR(convolve(stream, {args.inputs, rounded, static_cast<char*>(args.workspace) + kept}));
    return widen(stream, {rounded, args.outputs});
  };
}

absl::StatusOr<Launcher> PrepareConv(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  if (SamplesInPart(spec) < spec.inputs[0].shape[0]) return PrepareInParts(preparation, PrepareConv);
  if (!Epilogue(spec).empty()) {
    return FusedOrNot(
        preparation, CudnnName(), [&] { return EnginesFor(preparation); }, Unfused(preparation, PrepareConv));
  }
  if (HasEmptyInput(spec)) return ZeroOutputs(spec);
  return (spec.inputs[0].dtype == spec.outputs[0].dtype ? FindEngine : ConvolveAndWiden)(preparation);
}

const KernelEntry kConvEntry(ops::kConv, PrepareConv);
const KernelEntry kConvGradInputEntry(ops::kConvGradInput, PrepareConv);
const KernelEntry kConvGradWeightEntry(ops::kConvGradWeight, PrepareConv);

}  // namespace

void AddConvolution(OperationGraph& graph, const KernelSpec& spec, const Place& first, const Place& second,
                    const OperationGraph::Tensor& result) {
  const Direction& direction = spec.op == &ops::kConv            ? kForward
                               : spec.op == &ops::kConvGradInput ? kBackwardData
                                                                 : kBackwardFilter;
  Descriptor operation(direction.operation);
  for (const size_t i : {0, 1})
    operation.Set(direction.tensors[i],
                  graph.At(i == 0 ? first : second, ChannelsLast(spec.inputs[i].dtype, spec.inputs[i].shape))
                      .descriptor);
  graph.Add(operation.Set(direction.tensors[2], result.descriptor)
                .Set(direction.convolution, graph.Part(DescribeConvolution(spec.attrs.As<ops::ConvAttrs>())))
                .Set(direction.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                .Set(direction.beta, CUDNN_TYPE_FLOAT, 0.0F));
}

}  // namespace sluice::cuda
