// Tensors to and from other libraries through DLPack, with no copy: both sides see the same memory.
#pragma once

#include "absl/status/statusor.h"
#include "core/tensor.h"

// From <dlpack/dlpack.h>, or the other library's copy of it.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace sluice {

// Takes `managed` over, and calls its deleter when the last copy of the Tensor goes, or at once on an error.
// It must be dense and row-major, and in the CPU's memory, or in CUDA's own, pinned or managed memory. A
// read-only one stays so.
absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed);
absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed);

// The result keeps the elements alive until its receiver calls its deleter.
DLManagedTensorVersioned* ToDLPack(const Tensor& tensor);
// For libraries that take the structure from before DLPack 1.0. That has no flags, so a read-only tensor is
// copied, which throws for one on a GPU.
DLManagedTensor* ToUnversionedDLPack(const Tensor& tensor);

}  // namespace sluice
