// The files of a data set that is given as a list of paths.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// Each path is a file, a folder, or a shell's pattern for those. A folder stands for all files below it but
// hidden ones. The paths keep their order, and the files of each are sorted by bytes. Each must have a file.
absl::StatusOr<std::vector<std::string>> ListFiles(const std::vector<std::string>& paths);

// "FIRST", or "FIRST and 2 more files".
std::string DescribeFiles(const std::vector<std::string>& files);

}  // namespace sluice
