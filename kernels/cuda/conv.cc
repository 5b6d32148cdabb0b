// Convolutions through cuDNN's graph API. Sums are in f32, and f32 operands are rounded only with "tf32".
#include <algorithm>
#include <array>

#include "kernels/cuda/cudnn_descriptor.h"
#include "kernels/cuda/ops.h"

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

constexpr std::array<int64_t, 3> kTensorIds = {1, 2, 3};
// In bytes. No engine asks for more, and kBufferAlignment is a multiple of it.
constexpr int64_t kTensorAlignment = 32;

absl::Status EnsureHandle(CudaStream& stream) {
  if (stream.cudnn() != nullptr) return absl::OkStatus();
  cudnnHandle_t handle = nullptr;
  RETURN_IF_ERROR(Check(cudnnCreate(&handle), "cudnnCreate"));
  std::shared_ptr<cudnnContext> owner(handle, cudnnDestroy);
  RETURN_IF_ERROR(Check(cudnnSetStream(handle, stream.get()), "cudnnSetStream"));
  stream.cudnn() = std::move(owner);
  return absl::OkStatus();
}

cudnnDataType_t TypeOf(DType dtype) {
  return dtype == DType::kF16    ? CUDNN_DATA_HALF
         : dtype == DType::kBF16 ? CUDNN_DATA_BFLOAT16
                                 : CUDNN_DATA_FLOAT;
}

// Dimensions are always logical; the strides say channels-last.
absl::StatusOr<Descriptor> DescribeTensor(const TensorType& type, int64_t id) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, TypeOf(type.dtype))
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, type.shape)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, TensorType{type.dtype, type.shape, Layout::ChannelsLast(4)}.strides())
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kTensorAlignment)
      .Finalize();
}

// There is no attribute for groups: cuDNN divides the image's channels by the weight's.
absl::StatusOr<Descriptor> DescribeConvolution(const Attrs& attrs) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, attrs.Ints("strides"))
      .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, attrs.Ints("pads"))
      .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, attrs.Ints("pads"))
      .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, attrs.Ints("dilations"))
      .Finalize();
}

absl::StatusOr<Descriptor> DescribeGraph(const KernelSpec& spec, const Direction& direction,
                                         cudnnHandle_t handle) {
  Descriptor operation(direction.operation);
  const std::array types = {spec.inputs[0], spec.inputs[1], spec.outputs[0]};
  for (size_t i = 0; i < types.size(); ++i) {
    ASSIGN_OR_RETURN(const Descriptor tensor, DescribeTensor(types[i], kTensorIds[i]));
    operation.Set(direction.tensors[i], tensor);
  }
  ASSIGN_OR_RETURN(const Descriptor convolution, DescribeConvolution(spec.attrs));
  RETURN_IF_ERROR(operation.Set(direction.convolution, convolution)
                      .Set(direction.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                      .Set(direction.beta, CUDNN_TYPE_FLOAT, 0.0F)
                      .Finalize()
                      .status());
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .Finalize();
}

// Engine configurations, the likely fastest first.
absl::StatusOr<std::vector<Descriptor>> Suggestions(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  ASSIGN_OR_RETURN(const Descriptor heuristics,
                   Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                       .Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                       .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
                       .Finalize());
  ASSIGN_OR_RETURN(const int64_t count, heuristics.CountChildren(CUDNN_ATTR_ENGINEHEUR_RESULTS));
  return heuristics.GetChildren(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
}

// Whether the engine is as exact as the spec asks, and gives the same bits each time.
absl::StatusOr<bool> IsExact(const Descriptor& configuration, const KernelSpec& spec) {
  // For f32, tensor cores mean TF32.
  const bool true_f32 = spec.inputs[0].dtype == DType::kF32 && !spec.attrs.Has("tf32");
  ASSIGN_OR_RETURN(const auto engines, configuration.GetChildren(CUDNN_ATTR_ENGINECFG_ENGINE,
                                                                 CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1));
  if (engines.empty()) return Failed("cuDNN suggests a configuration with no engine");
  ASSIGN_OR_RETURN(const auto notes, engines[0].Get<cudnnBackendNumericalNote_t>(
                                         CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                         CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    return (true_f32 && note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  });
}

absl::Status Execute(const Descriptor& plan, CudaStream& stream, const KernelArgs& args) {
  const std::array addresses = {args.inputs[0], args.inputs[1], args.outputs[0]};
  ASSIGN_OR_RETURN(const Descriptor pack,
                   Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                       .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.size(),
                                 static_cast<const void*>(addresses.data()))
                       .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, kTensorIds)
                       .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, args.workspace)
                       .Finalize());
  return Check(cudnnBackendExecute(stream.cudnn().get(), plan.get(), pack.get()), "cudnnBackendExecute");
}

// An error says why this configuration will not do. The heuristics suggest some that fail only when run.
absl::StatusOr<Launcher> TryConfiguration(const Preparation& preparation, const Descriptor& configuration) {
  ASSIGN_OR_RETURN(const Descriptor plan, Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE,
                                                   preparation.stream.cudnn().get())
                                              .Finalize());
  ASSIGN_OR_RETURN(const auto workspace,
                   plan.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1));
  if (workspace.at(0) > preparation.workspace_bytes) return Failed("it needs ", FormatBytes(workspace[0]));
  Launcher launcher = [plan](CudaStream& stream, const KernelArgs& args) {
    return Execute(plan, stream, args);
  };
  RETURN_IF_ERROR(TryOut(preparation, launcher));
  return launcher;
}

absl::StatusOr<Launcher> FindEngine(const Preparation& preparation, const Direction& direction) {
  RETURN_IF_ERROR(EnsureHandle(preparation.stream));
  ASSIGN_OR_RETURN(const Descriptor graph,
                   DescribeGraph(preparation.spec, direction, preparation.stream.cudnn().get()));
  absl::Status first_refusal;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    const absl::StatusOr<std::vector<Descriptor>> configurations = Suggestions(graph, mode);
    first_refusal.Update(configurations.status());
    for (const Descriptor& configuration : configurations.value_or(std::vector<Descriptor>())) {
      ASSIGN_OR_RETURN(const bool exact, IsExact(configuration, preparation.spec));
      if (!exact) continue;
      absl::StatusOr<Launcher> launcher = TryConfiguration(preparation, configuration);
      if (launcher.ok() || absl::IsResourceExhausted(launcher.status())) return launcher;
      first_refusal.Update(launcher.status());
    }
  }
  return Failed("cuDNN has no deterministic ", NameOf(preparation.spec.inputs[0].dtype),
                " engine for this convolution within ", FormatBytes(preparation.workspace_bytes),
                " of workspace",
                first_refusal.ok() ? "" : "; the first was refused: ", first_refusal.message());
}

// cuDNN lacks engines from 16-bit operands to an f32 result, so that goes by way of the workspace.
absl::StatusOr<Launcher> ConvolveAndWiden(const Preparation& preparation, const Direction& direction) {
  KernelSpec narrow = preparation.spec;
  TensorType& result = narrow.outputs[0];
  result.dtype = narrow.inputs[0].dtype;
  const int64_t kept = RoundUp(result.bytes(), kBufferAlignment);
  ASSIGN_OR_RETURN(const Launcher convolve,
                   FindEngine({narrow, preparation.stream, preparation.workspace_bytes - kept}, direction));
  ExprBuilder builder;
  const Expr cast = builder.Finish({Cast(builder.Input(0, result.dtype), DType::kF32)});
  const KernelSpec widening{
      .attrs = {{"expr", cast}}, .inputs = {result}, .outputs = preparation.spec.outputs};
  ASSIGN_OR_RETURN(const Launcher widen,
                   PrepareElementwise({widening, preparation.stream, 0, preparation.architecture}));
  return [=](CudaStream& stream, const KernelArgs& args) {
    void* const rounded[] = {args.workspace};
    RETURN_IF_ERROR(convolve(stream, {args.inputs, rounded, static_cast<char*>(args.workspace) + kept}));
    return widen(stream, {rounded, args.outputs});
  };
}

absl::StatusOr<Launcher> Prepare(const Preparation& preparation, const Direction& direction) {
  const KernelSpec& spec = preparation.spec;
  if (HasEmptyInput(spec)) return ZeroOutput(spec);
  return (spec.inputs[0].dtype == spec.outputs[0].dtype ? FindEngine : ConvolveAndWiden)(preparation,
                                                                                         direction);
}

}  // namespace

absl::StatusOr<Launcher> PrepareConv(const Preparation& preparation) {
  return Prepare(preparation, kForward);
}

absl::StatusOr<Launcher> PrepareConvGradInput(const Preparation& preparation) {
  return Prepare(preparation, kBackwardData);
}

absl::StatusOr<Launcher> PrepareConvGradWeight(const Preparation& preparation) {
  return Prepare(preparation, kBackwardFilter);
}

}  // namespace sluice::cuda
