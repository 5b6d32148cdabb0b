// A run up to its first step: whose folder it is, and where to start from.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "job/train/loop.h"

namespace sluice {

struct RunOptions {
  std::optional<std::string> folder;  // runs/<the job file's name> by default.
  bool overwrite = false;
  // Continues from the newest checkpoint of the run that is there, if there is one.
  bool resume = false;
  bool trace = false;
  // Names of the launches that this process is part of, which last across restarts. The folder keeps them.
  std::vector<std::string> launches;
  // Those that have started it again. A run of one of them is resumed, whatever the flags above say.
  std::vector<std::string> restarted_by;
};

// From this process's variables.
void AddLaunches(RunOptions& run);

// Every rank makes the same calls, and gets the same error, which is OutOfRange if training diverged. Rank 0
// writes the files and prints to stdout, and its RunOptions hold for all.
class Run {
 public:
  static absl::StatusOr<Run> In(const std::string& folder, const RunOptions& flags, const Cluster& cluster);

  const RunFolder& folder() const { return folder_; }
  bool resumes() const { return resume_; }
  // Once, with a job whose data is loaded.
  absl::StatusOr<RunEnd> Train(const TrainingJob& job);

 private:
  Run(const std::string& folder, Cluster cluster) : folder_(folder), cluster_(std::move(cluster)) {}

  absl::Status Claim(const TrainingJob& job);
  absl::Status Start(RunContext& run, const Program& program);

  TimeAccount time_;
  RunFolder folder_;
  Cluster cluster_;
  std::set<std::string> launches_;
  bool overwrite_ = false;
  bool resume_ = false;
  bool asked_to_resume_ = false;  // By the user, and not by a restart.
  bool trace_ = false;
};

}  // namespace sluice
