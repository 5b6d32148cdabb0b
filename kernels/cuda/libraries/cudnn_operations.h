// Builds one of cuDNN's operation graphs over a kernel's operands.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/libraries/cudnn_engines.h"

namespace sluice::cuda {

// Keeps its first error, which Engines returns. Arithmetic is f32.
class OperationGraph {
 public:
  struct Form {
    static Form Of(const TensorType& type) { return {type.dtype, type.shape, type.strides()}; }
    Form As(DType other) const { return {other, shape, strides}; }

    DType dtype;
    Shape shape;
    Shape strides;
  };
  struct Tensor {
    Descriptor descriptor;
    Form form;
  };

  explicit OperationGraph(const Preparation& preparation)
      : OperationGraph(preparation, preparation.spec, 0) {}
  // For a kernel that has `product` in it, and keeps the start of the workspace for itself.
  OperationGraph(const Preparation& preparation, const KernelSpec& product, int64_t kept_bytes)
      : preparation_(preparation), product_(product), kept_bytes_(kept_bytes) {}

  Tensor At(const Place& place, const Form& form);
  Tensor Input(size_t number, const Form& form) { return At({Place::Kind::kInput, number}, form); }
  Tensor Output(size_t number, const Form& form) { return At({Place::Kind::kOutput, number}, form); }
  Tensor Constant(double value, size_t rank);
  // One that is never stored.
  Tensor Virtual(const Form& form);

  // Returns its `result`, which by default is virtual and f32.
  Tensor Pointwise(cudnnPointwiseMode_t mode, const std::vector<Tensor>& operands,
                   const std::optional<Tensor>& result = {});

  void MatMul(const Tensor& a, const Tensor& b, const Tensor& result);
  // Its bits may vary between runs.
  void Sum(const Tensor& terms, const Tensor& result);

  // Finalises a part of an operation.
  Descriptor Part(Descriptor descriptor);
  void Add(const Descriptor& operation) { operations_.push_back(Part(operation)); }

  absl::StatusOr<std::vector<Candidate>> Engines() const;

 private:
  Tensor Describe(const Form& form, const std::optional<TensorBinding>& binding);

  Preparation preparation_;
  const KernelSpec& product_;
  int64_t kept_bytes_;
  absl::Status status_;
  bool sums_ = false;
  int64_t last_id_ = 0;
  std::vector<TensorBinding> bindings_;
  std::vector<Descriptor> operations_;
};

}  // namespace sluice::cuda
