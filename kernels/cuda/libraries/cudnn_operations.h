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

// In bytes. No engine asks for more, and kBufferAlignment is a multiple of it. A tensor at an offset may have
// less.
inline constexpr int64_t kTensorAlignment = 32;

// Where a launch finds a tensor.
struct TensorBinding {
  enum class Place : uint8_t { kInput, kOutput, kWorkspace, kHost };

  Place place;
  size_t number = 0;   // The operand's.
  int64_t offset = 0;  // In bytes.
  int64_t id = 0;
  alignas(kTensorAlignment) float value = 0;  // On the host. cuDNN makes it a kernel's argument.
};

// Keeps its first error, which Engines returns. Arithmetic is f32.
class OperationGraph {
 public:
  // Of four axes.
  struct Form {
    static Form Of(const TensorType& type) { return {type.dtype, type.shape, type.strides()}; }
    // The same memory, with the last two axes swapped.
    Form Transposed() const;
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

  Tensor Input(size_t number, const Form& form, int64_t offset = 0);
  Tensor Output(size_t number, const Form& form, int64_t offset = 0);
  // Takes its memory from the kernel's workspace.
  Tensor Scratch(const Form& form);
  Tensor Constant(float value);
  // One that is never stored.
  Tensor Virtual(const Form& form);

  // Each of these returns its `result`, which by default is virtual and f32.
  Tensor Pointwise(cudnnPointwiseMode_t mode, const std::vector<Tensor>& operands,
                   const std::optional<Tensor>& result = {});
  Tensor MatMul(const Tensor& a, const Tensor& b, const std::optional<Tensor>& result = {});
  // Along the last axis.
  Tensor Reduce(cudnnReduceTensorOp_t mode, const Tensor& x);
  Tensor Transpose(const Tensor& x, DType dtype);
  // Each element's index along `axis`.
  Tensor Index(const Tensor& x, int64_t axis);

  // Finalises a part of an operation.
  Descriptor Part(Descriptor descriptor);
  void Add(const Descriptor& operation) { operations_.push_back(Part(operation)); }

  // In the heuristics' order, those that are as exact as the op asks. At least one.
  absl::StatusOr<std::vector<Candidate>> Engines() const;

 private:
  Tensor Describe(const Form& form, const std::optional<TensorBinding>& binding);
  Tensor AddPointwise(const Descriptor& function, const std::vector<Tensor>& operands, const Tensor& result);

  Preparation preparation_;
  absl::Status status_;
  int64_t last_id_ = 0;
  int64_t scratch_bytes_ = 0;
  std::vector<TensorBinding> bindings_;
  std::vector<Descriptor> operations_;
};

}  // namespace sluice::cuda
