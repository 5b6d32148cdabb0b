#include "job/runner/weights.h"

#include <algorithm>
#include <vector>

#include "absl/strings/strip.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/io/mapped_pages.h"

namespace sluice {
namespace {

Tensor LostByRounding(const Tensor& tensor, DType dtype) {
  const Tensor exact = tensor.Cast(DType::kF32);
  Tensor lost = tensor.Cast(dtype).Cast(DType::kF32);
  std::ranges::transform(exact.values<float>(), lost.values<float>(), lost.values<float>().begin(),
                         std::minus());
  return lost;
}

// A rank's part of a weight, as `convert` makes it. Neither the whole weight nor a wider copy is ever
// resident.
Tensor ConvertedPart(const Tensors& given, const std::string& name, const Shape& shape,
                     const checkpoint::Region& own, DType dtype,
                     absl::FunctionRef<Tensor(const Tensor&)> convert) {
  Tensor part(dtype, checkpoint::ShapeOf(own));
  checkpoint::Region piece = checkpoint::WholeRegion(shape);
  const auto take = [&](int64_t first, const Tensor& rows) {
    if (!piece.empty()) piece[0] = {{first, first + rows.shape()[0]}};
    if (piece.empty() || !checkpoint::OverlapsOf(piece[0], own[0]).empty())
      checkpoint::CopyOverlap(piece, convert(rows), own, part);
  };
  if (given.contains(name)) {
    VisitInPieces(given.at(name), take);
    return part;
  }
  Shape one = shape;
  one[0] = 1;
  for (int64_t i = 0; i < shape[0]; ++i) {
    const Tensor& slice = given.at(SliceName(name, i));
    VisitInPieces(Tensor(slice.dtype(), one, {std::shared_ptr<void>(), slice.data()}),
                  [&](int64_t /*first*/, const Tensor& rows) { take(i, rows); });
  }
  return part;
}

}  // namespace

absl::Status RunOnce(Executor& executor, Plan plan, StepCallbacks callbacks) {
  ASSIGN_OR_RETURN(const int number, executor.Add(std::move(plan)));
  RETURN_IF_ERROR(executor.Submit(number, std::move(callbacks)));
  RETURN_IF_ERROR(executor.Wait());
  executor.Remove(number);
  return absl::OkStatus();
}

absl::Status ReplaceWeights(VariableStore& store, const JobCompiler& compiler, const Tensors& given,
                            Coverage coverage, WeightSet set) {
  const std::map<std::string, TensorType> types = compiler.WeightTypes();
  ASSIGN_OR_RETURN(const Tensors matched, MatchWeights(types, given, coverage));
  ReleaseMappedPages();  // Those that were read to compare tied weights.
  for (const auto& [name, type] : types) {
    if (!matched.contains(name) && !matched.contains(SliceName(name, 0))) continue;
    const DType stored = type.dtype;
    for (const std::string_view prefix : {std::string_view(), kLowBitsPrefix, kAveragePrefix}) {
      const auto variable = compiler.variables().find(absl::StrCat(prefix, name));
      if (variable == compiler.variables().end() || (set == WeightSet::kAverage && prefix != kAveragePrefix))
        continue;
      const std::optional<checkpoint::Region> own = compiler.RegionOf(variable->first, compiler.rank());
      if (!own) continue;
      const DType dtype = variable->second.type.dtype;
      const auto convert = [&](const Tensor& rows) {
        return prefix == kLowBitsPrefix ? LostByRounding(rows, stored) : rows.Cast(dtype);
      };
      RETURN_IF_ERROR(
          store.Write(variable->first, ConvertedPart(matched, name, type.shape, *own, dtype, convert)));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadWeights(Executor& executor, const JobCompiler& compiler, WeightSet set,
                         const std::string& pattern, const WeightVisitor& visit) {
  const auto visit_variable = [&](const std::string& variable, const Tensor& value) {
    const std::string name(absl::StripPrefix(variable, kAveragePrefix));
    return visit(name, value.Cast(compiler.variables().at(name).type.dtype));
  };
  // Before the gathering, which may leave the arena larger.
  for (const auto& [name, variable] : compiler.WeightVariables(set, pattern)) {
    if (!visit || !compiler.IsWholeOnAllRanks(variable)) continue;
    ASSIGN_OR_RETURN(const Tensor weight, executor.store().Read(variable));
    RETURN_IF_ERROR(visit_variable(variable, weight));
  }
  for (const std::vector<std::string>& names : compiler.RoundsOfGathering(set, pattern)) {
    const auto consume = [&](std::span<void* const> buffers) {
      for (size_t i = 0; visit && i < names.size(); ++i) {
        const TensorType& type = compiler.variables().at(names[i]).type;
        RETURN_IF_ERROR(
            visit_variable(names[i], Tensor(type.dtype, type.shape, {std::shared_ptr<void>(), buffers[i]})));
      }
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(Plan plan, compiler.CompileGather(names));
    RETURN_IF_ERROR(RunOnce(executor, std::move(plan), {.consume = consume}));
  }
  return absl::OkStatus();
}

}  // namespace sluice
