// Checks the tensors that a caller passes for a step.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "job/compile/job_compiler.h"

namespace sluice {

// That `tensors` are exactly the ports, with `rows` rows each.
absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows);

// That `tensors` are exactly a predictor's inputs, in shapes that it allows.
absl::Status CheckDeclared(const std::vector<InputSpec>& inputs, const Tensors& tensors);

// That each of `tensors` can take the output of its name.
absl::Status CheckOutputs(const std::vector<Port>& ports, const Tensors& tensors);

// That class targets and indices are in range. The first of the rows is number `first_row` of the batch.
absl::Status CheckIndices(const std::vector<Port>& ports, const Tensors& tensors, int64_t first_row);

}  // namespace sluice
