// The folder in which a run leaves its results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/files/safetensors_file.h"
#include "job/observe/event_file.h"
#include "job/train/metrics_file.h"

namespace sluice {

// Only rank 0 calls anything but StartLog and the paths.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}
  // runs/<the job file's name>
  static std::string DefaultFor(const std::string& job_path);

  const std::string& path() const { return path_; }
  std::string job_path() const;
  std::string model_path() const;
  std::string checkpoints_path() const;

  // Whether a run has been here, for however short a time.
  bool HasRun() const;
  bool HasJob() const;
  bool HasModel() const;
  bool HasCheckpoint() const { return !Checkpoints().empty(); }
  // Whether that run belongs to one of these launches.
  bool IsOf(const std::vector<std::string>& launches) const;
  // Refuses a folder that holds any of a run's files.
  absl::Status CheckUnused() const;
  // Refuses a file that a run would delete or replace, or a folder whose model.safetensors is one.
  absl::Status CheckSurvives(const std::string& file) const;
  // Keeps other runs out, if one has been here. Otherwise Start does, so that a refused job leaves nothing.
  absl::Status LockIfUsed();

  // Deletes an earlier run's files, and no others.
  absl::Status Clear();
  // Makes the folder that of a run which has `done` steps behind it.
  absl::Status Start(std::string_view job_yaml, const std::vector<std::string>& launches, int64_t done,
                     bool keep_evaluation);
  // Sends this process's glog messages to logs/.
  void StartLog(int rank) const;

  // After Start: adds a row to metrics.jsonl and to TensorBoard's events.
  absl::Status Record(std::string_view row);
  // While the folder is locked.
  MetricsFile& metrics() { return *metrics_; }
  bool locked() const { return metrics_.has_value(); }
  // What the saved model says about itself.
  void set_model_metadata(Metadata metadata) { model_metadata_ = std::move(metadata); }
  absl::Status SaveModel(const Tensors& weights) const;
  absl::Status SaveTrace(std::string_view json) const;

 private:
  std::string PathOf(std::string_view name) const;
  bool Has(std::string_view name) const;
  std::vector<std::string> Checkpoints() const;
  absl::Status Lock(bool must_be_new);

  std::string path_;
  std::optional<MetricsFile> metrics_;
  std::optional<EventFile> events_;
  Metadata model_metadata_;
};

}  // namespace sluice
