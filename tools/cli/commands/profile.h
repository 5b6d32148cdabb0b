// `sluice bench --profile`: where a step's time goes, kernel by kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "job/program.h"

namespace sluice {

class Profiler {
 public:
  // Runs so many more steps, one at a time, and returns this rank's tables. All ranks call it together.
  static absl::StatusOr<std::string> Run(Program& program, int64_t steps,
                                         const std::function<StepRequest(int64_t step)>& request);
};

}  // namespace sluice
