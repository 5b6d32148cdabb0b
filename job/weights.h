// Matches weights from outside to a model's.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "core/tensor_type.h"

namespace sluice {

// A tensor for each of `wanted`, of its shape, by the rules of Program::SetWeights. Types may still differ
// in width.
absl::StatusOr<Tensors> MatchWeights(const std::map<std::string, TensorType>& wanted, const Tensors& given);

}  // namespace sluice
