#include "core/graph/signatures.h"

#include <utility>

namespace sluice {

Placement Normalized(Placement placement, int64_t size, int64_t ranks) {
  if (size / (placement.groups * placement.unit) % ranks == 0) placement.unit = 1;
  return placement;
}

std::optional<Signature> Refined(const OpDef& op, const KernelSpec& spec, Signature signature, size_t operand,
                                 Placement wanted, int64_t ranks) {
  const size_t inputs = signature.inputs.size();
  const auto at = [&](size_t i) -> Placement& {
    return i < inputs ? signature.inputs[i] : signature.outputs[i - inputs];
  };
  const Placement given = at(operand);
  if (given.kind != wanted.kind || given.dim != wanted.dim || wanted.groups % given.groups != 0)
    return std::nullopt;
  const int64_t groups = wanted.groups / given.groups;
  const int64_t unit = wanted.unit % given.unit == 0 ? wanted.unit / given.unit : 1;
  if ((groups > 1 && op.cuts != Cuts::kAny) || (unit > 1 && op.cuts == Cuts::kNone)) return std::nullopt;
  std::optional<int64_t> length;
  for (size_t i = 0; i < inputs + signature.outputs.size(); ++i) {
    Placement& placement = at(i);
    if (!placement.split()) continue;
    const int64_t size = (i < inputs ? spec.inputs[i] : spec.outputs[i - inputs]).shape[placement.dim];
    // Operands of different lengths correspond only as the op has cut them.
    const int64_t own = size / (placement.groups * placement.unit);
    if (groups * unit > 1 && std::exchange(length, own).value_or(own) != own) return std::nullopt;
    placement.groups *= groups;
    placement.unit *= unit;
    if (size % (placement.groups * placement.unit) != 0) return std::nullopt;
    placement = Normalized(placement, size, ranks);
  }
  if (at(operand) != wanted) return std::nullopt;
  return signature;
}

}  // namespace sluice
