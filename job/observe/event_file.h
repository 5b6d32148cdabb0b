// The rows of a run's metrics.jsonl, as scalars for TensorBoard.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "job/io/file_system.h"

namespace sluice {

// The rows are the record, and this file is made from them again at each start. So it needs no syncing, and
// whatever a kill did to it does not matter.
class EventFile {
 public:
  // The paths of those in the folder, oldest first. Other programs' event files are not among them.
  static std::vector<std::string> In(const std::string& folder);
  // Replaces them with one that has the rows of this file.
  static absl::StatusOr<EventFile> Start(const std::string& folder, const std::string& metrics_path);

  absl::Status Append(std::string_view row);

 private:
  explicit EventFile(std::unique_ptr<OutputFile> file) : file_(std::move(file)) {}

  std::unique_ptr<OutputFile> file_;
};

}  // namespace sluice
