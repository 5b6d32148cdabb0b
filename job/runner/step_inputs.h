// Checks the tensors that a caller passes for a step.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "job/compile/job_compiler.h"

namespace sluice {

// A rank's rows of a batch: a run for each micro-batch.
std::vector<Range> RowsOf(const Strategy& strategy, int rank, int64_t batch);

// In these three, `gpu` is the job's, on which tensors may be too.

// That `tensors` are exactly the ports, with `rows` rows where they have a batch axis.
absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows,
                          std::optional<int> gpu);
// That `tensors` are exactly a predictor's inputs, in shapes that it allows.
absl::Status CheckDeclared(const std::vector<InputSpec>& inputs, const Tensors& tensors,
                           std::optional<int> gpu);
// That each of `tensors` can take the output of its name.
absl::Status CheckOutputs(const std::vector<Port>& ports, const Tensors& tensors, const Tensors& inputs,
                          std::optional<int> gpu);

// That class targets and indices are in range. The first of the rows is number `first_row` of the batch.
absl::Status CheckIndices(const Port& port, const Tensor& given, int64_t first_row);

}  // namespace sluice
