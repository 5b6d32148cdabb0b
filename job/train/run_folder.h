// The folder in which a run leaves its results.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "core/tensor.h"
#include "job/files/file_system.h"

namespace sluice {

// Only rank 0 calls anything but StartLog.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}
  // runs/<the job file's name>
  static std::string DefaultFor(const std::string& job_path);

  const std::string& path() const { return path_; }

  // Refuses a folder that holds any of a run's files.
  absl::Status CheckUnused() const;
  // Refuses a file that Create would delete.
  absl::Status CheckSurvives(const std::string& file) const;

  // With `overwrite`, first deletes an earlier run's files, and no others.
  absl::Status Create(std::string_view job_yaml, bool overwrite);
  // Sends this process's glog messages to logs/.
  void StartLog(int rank) const;

  absl::Status AppendMetrics(std::string_view line) { return metrics_->Append(line); }
  absl::Status SaveModel(const Tensors& weights) const;
  absl::Status SaveTrace(std::string_view json) const;

 private:
  std::string PathOf(std::string_view name) const;

  std::string path_;
  std::unique_ptr<OutputFile> metrics_;
};

}  // namespace sluice
