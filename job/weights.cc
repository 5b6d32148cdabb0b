#include "job/weights.h"

#include "core/status.h"

namespace sluice {
namespace {

absl::Status WriteAll(VariableStore& store, const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(store.Write(name, tensor));
  return absl::OkStatus();
}

}  // namespace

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
