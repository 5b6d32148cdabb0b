// Cuts a large prediction into pieces of rows, where that cannot change its results.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "job/record/job_spec.h"

namespace sluice {

struct RowPieces {
  // For `spec`'s model on inputs of exactly the declared shapes. Nothing if they are small, or if the model's
  // ops do not show that each row of each output follows from the same row of the inputs alone.
  static std::optional<RowPieces> Of(const JobSpec& spec);

  int64_t all_rows = 0;
  int64_t rows = 0;           // In a piece.
  std::set<std::string> cut;  // The inputs that have rows. Each piece gets the others whole.
};

}  // namespace sluice
