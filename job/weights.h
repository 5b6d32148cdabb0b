// Gives a model's weights their values: the first ones, and those from outside.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "actor/executor.h"
#include "core/tensor.h"
#include "core/tensor_type.h"
#include "job/job_compiler.h"

namespace sluice {

// A tensor for each of `wanted`, of its type and shape, by the rules of Program::SetWeights.
absl::StatusOr<Tensors> MatchWeights(const std::map<std::string, TensorType>& wanted, const Tensors& given);

// These two need the store to themselves.
absl::Status ReplaceWeights(VariableStore& store, const std::map<std::string, TensorType>& wanted,
                            const Tensors& given);
absl::Status Initialize(Executor& executor, Initialization initialization);

}  // namespace sluice
