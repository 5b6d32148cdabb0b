// transformers' files have a tensor for each expert, where nn::Experts has one for them all. Nothing here
// copies a value.
#pragma once

#include "core/tensor.h"

namespace sluice {

// Names each expert's matrix as a slice of the model's, as MatchWeights takes them.
Tensors StackedExperts(const Tensors& stored);
// With the names of Mixtral, or else of Qwen3-MoE.
Tensors SeparateExperts(const Tensors& weights, bool mixtral);

}  // namespace sluice
