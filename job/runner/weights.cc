#include "job/runner/weights.h"

#include <algorithm>
#include <vector>

#include "core/base/names.h"
#include "core/base/status.h"

namespace sluice {
namespace {

Tensor LostByRounding(const Tensor& tensor, DType dtype) {
  const Tensor exact = tensor.Cast(DType::kF32);
  Tensor lost = tensor.Cast(dtype).Cast(DType::kF32);
  std::ranges::transform(exact.values<float>(), lost.values<float>(), lost.values<float>().begin(),
                         std::minus());
  return lost;
}

}  // namespace

absl::Status RunOnce(Executor& executor, Plan plan, StepCallbacks callbacks) {
  ASSIGN_OR_RETURN(const int number, executor.Add(std::move(plan)));
  RETURN_IF_ERROR(executor.Submit(number, std::move(callbacks)));
  RETURN_IF_ERROR(executor.Wait());
  executor.Remove(number);
  return absl::OkStatus();
}

absl::Status ReplaceWeights(VariableStore& store, const JobCompiler& compiler, const Tensors& given) {
  const std::map<std::string, TensorType> types = compiler.WeightTypes();
  ASSIGN_OR_RETURN(const Tensors matched, MatchWeights(types, given));
  for (const auto& [name, weight] : matched) {
    const DType stored = types.at(name).dtype;
    for (const auto& [own, part] : compiler.OwnParts({{name, weight}}))
      RETURN_IF_ERROR(store.Write(own, part.Cast(stored)));
    const std::string low_bits = absl::StrCat(kLowBitsPrefix, name);
    if (!compiler.variables().contains(low_bits)) continue;
    for (const auto& [own, part] : compiler.OwnParts({{low_bits, weight}}))
      RETURN_IF_ERROR(store.Write(own, LostByRounding(part, stored)));
  }
  return absl::OkStatus();
}

absl::Status ReadWeights(Executor& executor, const JobCompiler& compiler, const WeightVisitor& visit) {
  const std::map<std::string, TensorType> types = compiler.WeightTypes();
  // Before the gathering, which may leave the arena larger.
  for (const auto& [name, type] : types) {
    if (!visit || !compiler.IsWholeOnAllRanks(name)) continue;
    ASSIGN_OR_RETURN(const Tensor weight, executor.store().Read(name));
    RETURN_IF_ERROR(visit(name, weight));
  }
  for (const std::vector<std::string>& names : compiler.RoundsOfGathering()) {
    const auto consume = [&](std::span<void* const> buffers) {
      for (size_t i = 0; visit && i < names.size(); ++i) {
        const TensorType& type = types.at(names[i]);
        RETURN_IF_ERROR(
            visit(names[i], Tensor(type.dtype, type.shape, {std::shared_ptr<void>(), buffers[i]})));
      }
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(Plan plan, compiler.CompileGather(names));
    RETURN_IF_ERROR(RunOnce(executor, std::move(plan), {.consume = consume}));
  }
  return absl::OkStatus();
}

}  // namespace sluice
