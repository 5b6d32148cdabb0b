#include "kernels/cuda/libraries/cudnn_operations.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/choice_log.h"

namespace sluice::cuda {
namespace {

using Place = TensorBinding::Place;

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
  switch (dtype) {
    case DType::kF16:
      return CUDNN_DATA_HALF;
    case DType::kBF16:
      return CUDNN_DATA_BFLOAT16;
    case DType::kI32:
      return CUDNN_DATA_INT32;
    case DType::kBool:
      return CUDNN_DATA_BOOLEAN;
    default:
      return CUDNN_DATA_FLOAT;
  }
}

OperationGraph::Form RowMajor(const Shape& shape) { return OperationGraph::Form::Of({DType::kF32, shape}); }

Descriptor Function(cudnnPointwiseMode_t mode) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
           mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT);
  if (mode == CUDNN_POINTWISE_RELU_FWD)
    function.Set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN);
  return function;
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

struct Engine {
  std::string name;  // With all its settings.
  std::vector<cudnnBackendNumericalNote_t> notes;

  bool Has(cudnnBackendNumericalNote_t note) const { return std::ranges::count(notes, note) > 0; }
};

absl::StatusOr<Engine> EngineOf(const Descriptor& configuration) {
  ASSIGN_OR_RETURN(const auto engines, configuration.GetChildren(CUDNN_ATTR_ENGINECFG_ENGINE,
                                                                 CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1));
  if (engines.empty()) return Failed("cuDNN suggests a configuration with no engine");
  ASSIGN_OR_RETURN(const auto number,
                   engines[0].Get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1));
  Engine engine{absl::StrCat("engine ", number.at(0))};
  ASSIGN_OR_RETURN(engine.notes, engines[0].Get<cudnnBackendNumericalNote_t>(
                                     CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                     CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
  ASSIGN_OR_RETURN(const auto knobs,
                   configuration.GetChildren(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                             CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS));
  std::map<cudnnBackendKnobType_t, int64_t> settings;
  for (const Descriptor& knob : knobs) {
    ASSIGN_OR_RETURN(const auto type, knob.Get<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE,
                                                                       CUDNN_TYPE_KNOB_TYPE, 1));
    ASSIGN_OR_RETURN(const auto value,
                     knob.Get<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1));
    settings[type.at(0)] = value.at(0);
  }
  for (const auto& [type, value] : settings) absl::StrAppend(&engine.name, " k", type, "=", value);
  if (engine.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) engine.name += " on tensor cores";
  return engine;
}

// Empty if the engine is as exact as the spec asks, and does not say that its bits vary.
std::string_view ObjectionTo(const Engine& engine, const KernelSpec& spec) {
  const bool true_f32 = spec.inputs[0].dtype == DType::kF32 && !spec.attrs.As<ops::Rounding>().tf32;
  if (true_f32 && engine.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) return "it rounds f32 to TF32";
  if (engine.Has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)) return "it narrows its inputs";
  if (engine.Has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)) return "it adds in less than f32";
  if (engine.Has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)) return "it is not deterministic";
  return "";
}

// What all of a graph's engines share.
struct Operands {
  std::vector<TensorBinding> bindings;
  int64_t scratch_bytes = 0;  // The engine's own workspace follows.
};

const void* AddressOf(const TensorBinding& binding, const KernelArgs& args) {
  if (binding.place == Place::kHost) return &binding.value;
  if (binding.place == Place::kWorkspace) return static_cast<char*>(args.workspace) + binding.offset;
  return Operand<char>(binding.place == Place::kInput ? args.inputs : args.outputs, binding.number,
                       binding.offset);
}

absl::Status Execute(const Descriptor& plan, const Operands& operands, CudaStream& stream,
                     const KernelArgs& args) {
  std::vector<const void*> addresses(operands.bindings.size());
  std::vector<int64_t> ids(operands.bindings.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    addresses[i] = AddressOf(operands.bindings[i], args);
    ids[i] = operands.bindings[i].id;
  }
  void* const workspace = static_cast<char*>(args.workspace) + operands.scratch_bytes;
  ASSIGN_OR_RETURN(const Descriptor pack,
                   Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                       .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                                 std::ssize(addresses), static_cast<const void*>(addresses.data()))
                       .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
                       .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
                       .Finalize());
  return Check(cudnnBackendExecute(stream.cudnn().get(), plan.get(), pack.get()), "cudnnBackendExecute");
}

absl::StatusOr<Launcher> BuildPlan(const Preparation& preparation, const Descriptor& configuration,
                                   const Operands& operands) {
  ASSIGN_OR_RETURN(const Descriptor plan, Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE,
                                                   preparation.stream.cudnn().get())
                                              .Finalize());
  ASSIGN_OR_RETURN(const auto workspace,
                   plan.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1));
  const int64_t needed = operands.scratch_bytes + workspace.at(0);
  if (needed > preparation.workspace_bytes) {
    return Failed("it needs ", FormatBytes(needed), " of workspace, and has ",
                  FormatBytes(preparation.workspace_bytes));
  }
  return [plan, operands](CudaStream& stream, const KernelArgs& args) {
    return Execute(plan, operands, stream, args);
  };
}

}  // namespace

std::string CudnnName() { return absl::StrCat("cuDNN ", cudnnGetVersion()); }

OperationGraph::Form OperationGraph::Form::Transposed() const {
  Form other = *this;
  std::swap(other.shape[2], other.shape[3]);
  std::swap(other.strides[2], other.strides[3]);
  return other;
}

Descriptor OperationGraph::Part(Descriptor descriptor) {
  status_.Update(descriptor.Finalize().status());
  return descriptor;
}

OperationGraph::Tensor OperationGraph::Describe(const Form& form,
                                                const std::optional<TensorBinding>& binding) {
  const int64_t id = ++last_id_;
  if (binding) bindings_.emplace_back(*binding).id = id;
  const int64_t alignment = std::gcd(kTensorAlignment, binding ? binding->offset : 0);
  const bool by_value = binding && binding->place == Place::kHost;
  return {Part(Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                   .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, TypeOf(form.dtype))
                   .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, form.shape)
                   .Set(CUDNN_ATTR_TENSOR_STRIDES, form.strides)
                   .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                   .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, alignment)
                   .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, !binding)
                   .Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, by_value)),
          form};
}

OperationGraph::Tensor OperationGraph::Input(size_t number, const Form& form, int64_t offset) {
  return Describe(form, TensorBinding{Place::kInput, number, offset});
}

OperationGraph::Tensor OperationGraph::Output(size_t number, const Form& form, int64_t offset) {
  return Describe(form, TensorBinding{Place::kOutput, number, offset});
}

OperationGraph::Tensor OperationGraph::Scratch(const Form& form) {
  const int64_t offset = scratch_bytes_;
  scratch_bytes_ += RoundUp(ElementCount(form.shape) * SizeOf(form.dtype), kBufferAlignment);
  return Describe(form, TensorBinding{.place = Place::kWorkspace, .offset = offset});
}

OperationGraph::Tensor OperationGraph::Constant(float value) {
  return Describe(RowMajor({1, 1, 1, 1}), TensorBinding{.place = Place::kHost, .value = value});
}

OperationGraph::Tensor OperationGraph::Virtual(const Form& form) { return Describe(form, std::nullopt); }

OperationGraph::Tensor OperationGraph::AddPointwise(const Descriptor& function,
                                                    const std::vector<Tensor>& operands,
                                                    const Tensor& result) {
  constexpr cudnnBackendAttributeName_t kOperands[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                       CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                       CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Part(function));
  for (size_t i = 0; i < operands.size(); ++i) operation.Set(kOperands[i], operands[i].descriptor);
  Add(operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor));
  return result;
}

OperationGraph::Tensor OperationGraph::Pointwise(cudnnPointwiseMode_t mode,
                                                 const std::vector<Tensor>& operands,
                                                 const std::optional<Tensor>& result) {
  return AddPointwise(Function(mode), operands, result ? *result : Virtual(operands[0].form.As(DType::kF32)));
}

OperationGraph::Tensor OperationGraph::Index(const Tensor& x, int64_t axis) {
  return AddPointwise(
      Function(CUDNN_POINTWISE_GEN_INDEX).Set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis), {x},
      Virtual(x.form.As(DType::kI32)));
}

OperationGraph::Tensor OperationGraph::MatMul(const Tensor& a, const Tensor& b,
                                              const std::optional<Tensor>& result) {
  const Shape& left = a.form.shape;
  Tensor c = result ? *result : Virtual(RowMajor({left[0], left[1], left[2], b.form.shape[3]}));
  Add(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, c.descriptor)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_DESC,
               Part(Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                        .Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT))));
  return c;
}

OperationGraph::Tensor OperationGraph::Reduce(cudnnReduceTensorOp_t mode, const Tensor& x) {
  const Shape& shape = x.form.shape;
  Tensor y = Virtual(RowMajor({shape[0], shape[1], shape[2], 1}));
  Add(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y.descriptor)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_DESC,
               Part(Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                        .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                        .Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, mode))));
  return y;
}

OperationGraph::Tensor OperationGraph::Transpose(const Tensor& x, DType dtype) {
  Tensor y = Virtual(x.form.Transposed().As(dtype));
  Add(Descriptor(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor)
          .Set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y.descriptor));
  return y;
}

absl::StatusOr<std::vector<Candidate>> OperationGraph::Engines() const {
  RETURN_IF_ERROR(status_);
  RETURN_IF_ERROR(EnsureHandle(preparation_.stream));
  ASSIGN_OR_RETURN(const Descriptor graph, Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                                               .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
                                               .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE,
                                                    preparation_.stream.cudnn().get())
                                               .Finalize());
  std::vector<Candidate> candidates;
  absl::Status first_refusal;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    const absl::StatusOr<std::vector<Descriptor>> configurations = Suggestions(graph, mode);
    first_refusal.Update(configurations.status());
    for (const Descriptor& configuration : configurations.value_or(std::vector<Descriptor>())) {
      ASSIGN_OR_RETURN(const Engine engine, EngineOf(configuration));
      if (const std::string_view objection = ObjectionTo(engine, preparation_.spec); !objection.empty()) {
        LogChoice(preparation_.spec, absl::StrCat("refuses ", engine.name, ": ", objection));
        continue;
      }
      candidates.push_back({engine.name, [preparation = preparation_, configuration,
                                          operands = Operands{bindings_, scratch_bytes_}] {
                              return BuildPlan(preparation, configuration, operands);
                            }});
    }
  }
  if (!candidates.empty()) return candidates;
  return first_refusal.ok() ? Failed("cuDNN suggests no engine that is exact and deterministic")
                            : first_refusal;
}

}  // namespace sluice::cuda
