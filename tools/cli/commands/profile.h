// `sluice bench --profile`: where a step's time goes, kernel by kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "job/predictor.h"
#include "job/program.h"

namespace sluice {

// Runs so many more steps, one at a time, and returns this rank's tables. All ranks call it together.
absl::StatusOr<std::string> Profile(Program& program, int64_t steps,
                                    const std::function<StepRequest(int64_t step)>& request);

absl::StatusOr<std::string> Profile(const Predictor& predictor, int64_t calls, const Tensors& inputs);

}  // namespace sluice
