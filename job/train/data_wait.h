#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "job/program.h"
#include "job/train/report.h"

namespace sluice {

// Measures for how long one step could not start because its batch was being loaded.
class DataWait {
 public:
  // Puts a clock round the request's `load`.
  explicit DataWait(StepRequest& request) {
    request.load = [clocks = clocks_, load = std::move(request.load)](int64_t first_row,
                                                                      const Tensors& rows) {
      if (!clocks->since_begun) clocks->since_begun.emplace();
      absl::Status status = load(first_row, rows);
      clocks->since_ended = {};
      return status;
    };
  }

  // For the step's `consume`: the part of the loading that came after the previous step, which ended so
  // long ago.
  double WithinLast(double milliseconds) const {
    if (!clocks_->since_begun) return 0;
    const double begun = std::min(milliseconds, clocks_->since_begun->seconds() * 1000);
    return std::max(0.0, begun - clocks_->since_ended.seconds() * 1000);
  }

 private:
  struct Clocks {
    std::optional<Stopwatch> since_begun;  // At the first micro-batch.
    Stopwatch since_ended;
  };

  std::shared_ptr<Clocks> clocks_ = std::make_shared<Clocks>();
};

}  // namespace sluice
