// The folder in which a run leaves its results.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/cluster.h"
#include "job/observe/event_file.h"
#include "job/train/metrics_file.h"
#include "job/train/report.h"

namespace sluice {

inline constexpr char kShardIndex[] = "model.safetensors.index.json";
// These two are among the AddedFiles, and are made from the model.
inline constexpr char kOnnxModel[] = "model.onnx";
inline constexpr char kOnnxData[] = "model.onnx.data";

// Files beside the model that not every run has, by name, and with their text if that is known at the start.
using AddedFiles = std::map<std::string, std::optional<std::string>>;

// Only rank 0 calls anything but CheckShared, StartLog and the paths.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}
  // runs/<the job file's name>
  static std::string DefaultFor(const std::string& job_path);

  const std::string& path() const { return path_; }
  std::string job_path() const;
  std::string model_path() const;
  std::string average_model_path() const;
  std::string best_model_path() const;
  std::string metrics_path() const;
  std::string checkpoints_path() const;
  std::string onnx_path() const { return PathOf(kOnnxModel); }

  // Whether a run has been here, for however short a time.
  bool HasRun() const;
  bool HasJob() const;
  bool HasModel() const;
  bool HasCheckpoint() const { return !Checkpoints().empty(); }
  // Those that the run belongs to.
  std::vector<std::string> Launches() const;
  std::set<std::string> Added() const;
  bool HasUsersOwn(const std::string& name) const { return Has(name) && !Added().contains(name); }
  // Drops those of which the user has one there, and returns their names. One that is to be written later is
  // an error.
  absl::StatusOr<std::vector<std::string>> KeepUsersOwn(AddedFiles& files) const;
  bool IsJob(const std::string& file) const;
  // Every rank calls it, and gets the same error, which leaves nothing behind.
  absl::Status CheckShared(const Cluster& cluster) const;
  // Refuses a folder that holds any of a run's files.
  absl::Status CheckUnused() const;
  // Refuses a file that a run would delete or replace, or a folder whose weights are such files.
  absl::Status CheckSurvives(const std::string& file) const;
  // Keeps other runs out, if one has been here. Otherwise Start does, so that a refused job leaves nothing.
  absl::Status LockIfUsed();

  // Deletes an earlier run's files, and no others.
  absl::Status Clear();
  struct Beginning {
    std::optional<std::string> job_yaml;  // Without it, the one that is there stays.
    std::vector<std::string> launches;
    AddedFiles added;
    int64_t done = 0;  // The steps behind the run.
    bool keep_evaluation = false;
    bool trains = false;  // Then a model that is there is no longer the run's.
  };
  absl::Status Start(const Beginning& beginning);
  // Returns its new path.
  absl::StatusOr<std::string> SetBestModelAside() const;
  // Sends this process's glog messages to logs/.
  void StartLog(int rank) const;

  // After Start: adds a row to metrics.jsonl and to TensorBoard's events.
  absl::Status Record(std::string_view row);
  // While the folder is locked.
  MetricsFile& metrics() { return *metrics_; }
  bool locked() const { return metrics_.has_value(); }
  absl::Status SaveTrace(std::string_view json) const;

 private:
  std::string PathOf(std::string_view name) const;
  bool Has(std::string_view name) const;
  std::vector<std::string> LinesOf(std::string_view name) const;
  absl::Status Add(const AddedFiles& added, bool anew) const;
  absl::Status SetShardsAside() const;
  std::vector<std::string> Checkpoints() const;
  absl::Status Lock(bool must_be_new);

  std::string path_;
  std::optional<MetricsFile> metrics_;
  std::optional<EventFile> events_;
  Stopwatch since_check_;  // That the folder is still this run's.
};

}  // namespace sluice
