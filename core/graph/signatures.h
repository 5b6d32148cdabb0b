// An op's shardings, refined to the groups and units that its operands have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/graph/op.h"

namespace sluice {

// One form for all the splits of an axis of `size` that give `ranks` ranks the same parts.
Placement Normalized(Placement placement, int64_t size, int64_t ranks);

// The variant of an op's `signature` that gives `wanted` to an operand, if there is one. The outputs are
// counted after the inputs. `wanted` and the result are normalized for `ranks`.
std::optional<Signature> Refined(const OpDef& op, const KernelSpec& spec, Signature signature, size_t operand,
                                 Placement wanted, int64_t ranks);

}  // namespace sluice
