#include "kernels/cuda/libraries/cudnn_operations.h"

#include "core/ops/ops.h"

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

}  // namespace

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
  sums_ = true;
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
  const bool true_f32 = product_.inputs[0].dtype == DType::kF32 && !product_.attrs.As<ops::Rounding>().tf32;
  return EnginesFor(preparation_, {graph, bindings_, kept_bytes_, true_f32, sums_});
}

}  // namespace sluice::cuda
