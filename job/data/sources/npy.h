// NumPy's files of one array.
#pragma once

#include "job/data/column.h"

namespace sluice::npy {

absl::StatusOr<std::unique_ptr<Column>> OpenColumn(const std::string& path);

}  // namespace sluice::npy
