#include "kernels/cuda/libraries/cudnn_operations.h"

#include <algorithm>
#include <map>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/choice_log.h"

namespace sluice::cuda {
namespace {

// In bytes. No engine asks for more, and kBufferAlignment is a multiple of it.
constexpr int64_t kTensorAlignment = 32;

cudnnDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return CUDNN_DATA_HALF;
    case DType::kBF16:
      return CUDNN_DATA_BFLOAT16;
    case DType::kBool:
      return CUDNN_DATA_BOOLEAN;
    default:
      return CUDNN_DATA_FLOAT;
  }
}

Descriptor Function(cudnnPointwiseMode_t mode) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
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

using Bindings = std::vector<TensorBinding>;

absl::Status Execute(const Descriptor& plan, const Bindings& bindings, int64_t kept_bytes, CudaStream& stream,
                     const KernelArgs& args) {
  std::vector<const void*> addresses(bindings.size());
  std::vector<int64_t> ids(bindings.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    addresses[i] = bindings[i].place ? AddressOf<float>(bindings[i].place, args) : &bindings[i].constant;
    ids[i] = bindings[i].id;
  }
  ASSIGN_OR_RETURN(const Descriptor pack,
                   Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                       .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                                 std::ssize(addresses), static_cast<const void*>(addresses.data()))
                       .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
                       .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                            static_cast<char*>(args.workspace) + kept_bytes)
                       .Finalize());
  return Check(cudnnBackendExecute(stream.cudnn().get(), plan.get(), pack.get()), "cudnnBackendExecute");
}

absl::StatusOr<Launcher> BuildPlan(const Preparation& preparation, const Descriptor& configuration,
                                   const Bindings& bindings, int64_t kept_bytes) {
  ASSIGN_OR_RETURN(const Descriptor plan, Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                              .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE,
                                                   preparation.stream.cudnn().get())
                                              .Finalize());
  ASSIGN_OR_RETURN(const auto workspace,
                   plan.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1));
  const int64_t needed = workspace.at(0);
  if (needed > preparation.workspace_bytes - kept_bytes) {
    return Failed("it needs ", FormatBytes(needed), " of workspace, and has ",
                  FormatBytes(preparation.workspace_bytes - kept_bytes));
  }
  return [=](CudaStream& stream, const KernelArgs& args) {
    return Execute(plan, bindings, kept_bytes, stream, args);
  };
}

}  // namespace

std::string CudnnName() { return absl::StrCat("cuDNN ", cudnnGetVersion()); }

Descriptor OperationGraph::Part(Descriptor descriptor) {
  status_.Update(descriptor.Finalize().status());
  return descriptor;
}

OperationGraph::Tensor OperationGraph::Describe(const Form& form,
                                                const std::optional<TensorBinding>& binding) {
  const int64_t id = ++last_id_;
  if (binding) bindings_.emplace_back(*binding).id = id;
  return {Part(Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                   .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, TypeOf(form.dtype))
                   .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, form.shape)
                   .Set(CUDNN_ATTR_TENSOR_STRIDES, form.strides)
                   .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                   .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kTensorAlignment)
                   .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, !binding)
                   .Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, binding && !binding->place)),
          form};
}

OperationGraph::Tensor OperationGraph::At(const Place& place, const Form& form) {
  return Describe(form, TensorBinding{place});
}

OperationGraph::Tensor OperationGraph::Constant(double value, size_t rank) {
  return Describe(Form::Of({DType::kF32, Shape(rank, 1)}),
                  TensorBinding{.constant = static_cast<float>(value)});
}

OperationGraph::Tensor OperationGraph::Virtual(const Form& form) { return Describe(form, std::nullopt); }

OperationGraph::Tensor OperationGraph::Pointwise(cudnnPointwiseMode_t mode,
                                                 const std::vector<Tensor>& operands,
                                                 const std::optional<Tensor>& result) {
  constexpr cudnnBackendAttributeName_t kOperands[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                       CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                       CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Tensor y = result ? *result : Virtual(operands[0].form.As(DType::kF32));
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Part(Function(mode)));
  for (size_t i = 0; i < operands.size(); ++i) operation.Set(kOperands[i], operands[i].descriptor);
  Add(operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.descriptor));
  return y;
}

void OperationGraph::MatMul(const Tensor& a, const Tensor& b, const Tensor& result) {
  const Descriptor how = Part(Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                                  .Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT));
  Add(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_DESC, how)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
          .Set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor));
}

void OperationGraph::Sum(const Tensor& terms, const Tensor& result) {
  const Descriptor how = Part(
      Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, CUDNN_REDUCE_TENSOR_ADD)
          .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT));
  Add(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, how)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, terms.descriptor)
          .Set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor));
}

absl::StatusOr<std::vector<Candidate>> OperationGraph::Engines() const {
  RETURN_IF_ERROR(status_);
  RETURN_IF_ERROR(EnsureCudnn(preparation_.stream));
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
      if (const std::string_view objection = ObjectionTo(engine, product_); !objection.empty()) {
        LogChoice(preparation_.spec, absl::StrCat("refuses ", engine.name, ": ", objection));
        continue;
      }
      candidates.push_back({engine.name, [preparation = preparation_, configuration, bindings = bindings_,
                                          kept_bytes = kept_bytes_] {
                              return BuildPlan(preparation, configuration, bindings, kept_bytes);
                            }});
    }
  }
  if (!candidates.empty()) return candidates;
  return first_refusal.ok() ? Failed("cuDNN suggests no engine that is exact and deterministic")
                            : first_refusal;
}

}  // namespace sluice::cuda
