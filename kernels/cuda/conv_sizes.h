// What planning and preparing a convolution, or either of its gradients, must agree on.
#pragma once

#include <cstdint>

#include "core/backend/kernel_spec.h"
#include "core/ops/ops.h"

namespace sluice::cuda {

inline bool IsWeightGradient(const KernelSpec& spec) { return spec.op == &ops::kConvGradWeight; }
inline const TensorType& WeightOf(const KernelSpec& spec) {
  return IsWeightGradient(spec) ? spec.outputs[0] : spec.inputs[1];
}
// Whether an input has the batch axis, as neither a weight nor a bias does.
inline bool IsImages(const KernelSpec& spec, size_t input) {
  return spec.inputs[input].rank() == 4 && (input != 1 || IsWeightGradient(spec));
}

// Tensor cores take a group's channels 16 bytes at a time, so cuDNN may copy an operand to pad them.
// The elements of that copy, or else of the operand, which is a reference into `spec`.
int64_t PaddedSize(const KernelSpec& spec, const TensorType& operand);

// A batch that has more than `most_elements` goes in parts of this many samples.
int64_t SamplesInPart(const KernelSpec& spec);
// The op for so many samples. Parts of a weight's gradient are f32, to be added up.
KernelSpec PartOfBatch(KernelSpec spec, int64_t samples);
// The workspace that one part's result waits in.
int64_t KeptForPart(const KernelSpec& spec);

}  // namespace sluice::cuda
