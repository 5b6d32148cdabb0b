#include "job/weights.h"

#include <cstring>
#include <vector>

#include "core/status.h"

namespace sluice {
namespace {

// The weights that are spread over the ranks, a few at a time, so that none needs room for them all.
std::vector<std::vector<std::string>> RoundsOfGathering(const JobCompiler& compiler) {
  constexpr int64_t kRoundBytes = int64_t{16} << 20;
  std::vector<std::vector<std::string>> rounds;
  int64_t bytes = 0;
  for (const auto& [name, type] : compiler.WeightTypes()) {
    if (compiler.IsWholeOnAllRanks(name)) continue;
    bytes += type.bytes();
    if (rounds.empty() || bytes > kRoundBytes) {
      rounds.emplace_back();
      bytes = type.bytes();
    }
    rounds.back().push_back(name);
  }
  return rounds;
}

}  // namespace

absl::Status WriteAll(VariableStore& store, const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(store.Write(name, tensor));
  return absl::OkStatus();
}

absl::Status RunOnce(Executor& executor, Plan plan, StepCallbacks callbacks) {
  ASSIGN_OR_RETURN(const int number, executor.Add(std::move(plan)));
  RETURN_IF_ERROR(executor.Submit(number, std::move(callbacks)));
  RETURN_IF_ERROR(executor.Wait());
  executor.Remove(number);
  return absl::OkStatus();
}

absl::Status ReplaceWeights(VariableStore& store, const JobCompiler& compiler, const Tensors& given) {
  ASSIGN_OR_RETURN(Tensors matched, MatchWeights(compiler.WeightTypes(), given));
  return WriteAll(store, compiler.OwnParts(std::move(matched)));
}

absl::StatusOr<Tensors> ReadWeights(Executor& executor, const JobCompiler& compiler, bool keep) {
  const std::map<std::string, TensorType> types = compiler.WeightTypes();
  Tensors weights;
  for (const std::vector<std::string>& names : RoundsOfGathering(compiler)) {
    const auto consume = [&](std::span<void* const> buffers) {
      for (size_t i = 0; keep && i < names.size(); ++i) {
        const TensorType& type = types.at(names[i]);
        const Tensor& weight = weights[names[i]] = Tensor(type.dtype, type.shape);
        if (weight.size() > 0) std::memcpy(weight.data(), buffers[i], weight.bytes());
      }
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(Plan plan, compiler.CompileGather(names));
    RETURN_IF_ERROR(RunOnce(executor, std::move(plan), {.consume = consume}));
  }
  for (const auto& [name, type] : types) {
    if (!keep || weights.contains(name)) continue;
    ASSIGN_OR_RETURN(weights[name], executor.store().Read(name));
  }
  return weights;
}

absl::Status Initialize(Executor& executor, Initialization initialization) {
  if (!initialization.plan.variables().empty())
    RETURN_IF_ERROR(RunOnce(executor, std::move(initialization.plan), {}));
  return WriteAll(executor.store(), initialization.values);
}

}  // namespace sluice
