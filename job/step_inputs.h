// Checks the tensors that a caller passes for a step.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "job/job_compiler.h"

namespace sluice {

// That `tensors` are exactly the ports, with `rows` rows each.
absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows);

// That class targets are in range. The first of the rows is number `first_row` of the batch.
absl::Status CheckClasses(const std::vector<Port>& ports, const Tensors& tensors, int64_t first_row);

}  // namespace sluice
