// Moves a model's weights in and out: those from outside, and the trained ones.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "actor/executor.h"
#include "core/backend/tensor_type.h"
#include "core/tensor.h"
#include "job/compile/job_compiler.h"

namespace sluice {

// A tensor for each of `wanted`, of its shape, by the rules of Program::SetWeights. None is converted yet.
absl::StatusOr<Tensors> MatchWeights(const std::map<std::string, TensorType>& wanted, const Tensors& given,
                                     Coverage coverage = Coverage::kAll);
// A weight may also be given as all the slices of its first axis, under these names, which the result keeps.
std::string SliceName(std::string_view weight, int64_t index);

// Adds a plan, runs one step of it, and removes it.
absl::Status RunOnce(Executor& executor, Plan plan, StepCallbacks callbacks);

// These need the store to themselves. The tensors are whole, whatever parts of them this rank keeps.
absl::Status ReplaceWeights(VariableStore& store, const JobCompiler& compiler, const Tensors& given,
                            Coverage coverage, WeightSet set);
// All ranks call it together. Those without a `visit` only help the others to get the weights.
using WeightVisitor = std::function<absl::Status(const std::string& name, const Tensor& weight)>;
absl::Status ReadWeights(Executor& executor, const JobCompiler& compiler, WeightSet set,
                         const std::string& pattern, const WeightVisitor& visit);

}  // namespace sluice
