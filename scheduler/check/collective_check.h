// The part of CheckPlan that looks at one collective by itself.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/plan/plan.h"

namespace sluice {

// The operands are what the attributes and the rank's place in the mesh call for.
absl::Status CheckCollective(const Plan& plan, const plan::Instruction& instruction);

// The axes from the outermost, but for `without` and those of size 1. Those do not affect where elements are,
// and ranks may order them differently.
Shape OrderInMemory(const TensorType& type, int64_t without = -1);

}  // namespace sluice
