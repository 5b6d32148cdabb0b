// Moves a model's weights in and out: the first ones, those from outside, and the trained ones.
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

// Adds a plan, runs one step of it, and removes it.
absl::Status RunOnce(Executor& executor, Plan plan, StepCallbacks callbacks);
// Writes this rank's parts of some variables, while no step runs.
absl::Status WriteAll(VariableStore& store, const Tensors& tensors);

// These need the store to themselves. The tensors are whole, whatever parts of them this rank keeps.
absl::Status ReplaceWeights(VariableStore& store, const JobCompiler& compiler, const Tensors& given);
// All ranks call it together. Those that do not `keep` the weights only help the others to get them.
absl::StatusOr<Tensors> ReadWeights(Executor& executor, const JobCompiler& compiler, bool keep);
absl::Status Initialize(Executor& executor, Initialization initialization);

}  // namespace sluice
