// Builds one of cuDNN's operation graphs over a kernel's operands, and finds the engines that can run it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/libraries/cudnn_descriptor.h"
#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {

// With its version.
std::string CudnnName();

// Where a launch finds a tensor.
struct TensorBinding {
  bool output = false;
  size_t number = 0;  // The operand's.
  int64_t id = 0;
};

// Keeps its first error, which Engines returns. Arithmetic is f32.
class OperationGraph {
 public:
  // Of four axes.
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

  explicit OperationGraph(const Preparation& preparation) : preparation_(preparation) {}

  Tensor Input(size_t number, const Form& form);
  Tensor Output(size_t number, const Form& form);
  // One that is never stored.
  Tensor Virtual(const Form& form);

  // Returns its `result`, which by default is virtual and f32.
  Tensor Pointwise(cudnnPointwiseMode_t mode, const std::vector<Tensor>& operands,
                   const std::optional<Tensor>& result = {});

  // Finalises a part of an operation.
  Descriptor Part(Descriptor descriptor);
  void Add(const Descriptor& operation) { operations_.push_back(Part(operation)); }

  // In the heuristics' order, those that are as exact as the op asks. At least one.
  absl::StatusOr<std::vector<Candidate>> Engines() const;

 private:
  Tensor Describe(const Form& form, const std::optional<TensorBinding>& binding);

  Preparation preparation_;
  absl::Status status_;
  int64_t last_id_ = 0;
  std::vector<TensorBinding> bindings_;
  std::vector<Descriptor> operations_;
};

}  // namespace sluice::cuda
