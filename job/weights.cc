#include "job/weights.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr std::string_view kBatchCount = "num_batches_tracked";

// DistributedDataParallel and torch.compile each put one of these before the names.
std::string WithoutWrappers(std::string_view name, const std::map<std::string, TensorType>& wanted) {
  while (!wanted.contains(std::string(name)) &&
         (absl::ConsumePrefix(&name, "module.") || absl::ConsumePrefix(&name, "_orig_mod."))) {
  }
  return std::string(name);
}

absl::Status WriteAll(VariableStore& store, const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(store.Write(name, tensor));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensors> MatchWeights(const std::map<std::string, TensorType>& wanted, const Tensors& given) {
  Tensors matched;
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> misshapen;
  for (const auto& [stored_name, tensor] : given) {
    const std::string name = WithoutWrappers(stored_name, wanted);
    const auto type = wanted.find(name);
    // Nothing is computed from it, and an imported model has none.
    if (type == wanted.end() && name.ends_with(kBatchCount)) continue;
    if (type == wanted.end() || !matched.emplace(name, tensor).second) {
      extra.push_back(stored_name);
    } else if (tensor.shape() != type->second.shape ||
               IsFloat(tensor.dtype()) != IsFloat(type->second.dtype)) {
      misshapen.push_back(absl::StrCat(stored_name, " is ",
                                       ToString(TensorType{tensor.dtype(), tensor.shape()}),
                                       " but the model's is ", ToString(type->second)));
    }
  }
  for (const auto& [name, type] : wanted) {
    if (matched.contains(name)) continue;
    // Old PyTorch files lack this count, and PyTorch itself loads them strictly all the same.
    if (name.ends_with(kBatchCount))
      matched.emplace(name, Tensor(type.dtype, type.shape));
    else
      missing.push_back(name);
  }

  std::string problems;
  const auto list = [&](std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty())
      absl::StrAppend(&problems, "; ", names.size(), " ", what, ": ", absl::StrJoin(names, ", "));
  };
  list("missing", missing);
  list("not in the model", extra);
  list("of another shape or type", misshapen);
  if (!problems.empty()) return Invalid("the weights do not fit the model", problems);
  for (auto& [name, tensor] : matched) tensor = tensor.Cast(wanted.at(name).dtype);
  return matched;
}

absl::Status ReplaceWeights(VariableStore& store, const std::map<std::string, TensorType>& wanted,
                            const Tensors& given) {
  ASSIGN_OR_RETURN(const Tensors matched, MatchWeights(wanted, given));
  return WriteAll(store, matched);
}

absl::Status Initialize(Executor& executor, Initialization initialization) {
  if (!initialization.plan.variables().empty()) {
    ASSIGN_OR_RETURN(const int plan, executor.Add(std::move(initialization.plan)));
    RETURN_IF_ERROR(executor.Submit(plan, {}));
    RETURN_IF_ERROR(executor.Wait());
    executor.Remove(plan);
  }
  return WriteAll(executor.store(), initialization.values);
}

}  // namespace sluice
