// What `sluice run`, `infer`, `bench`, `plan` and `doctor` do.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/cluster.h"

namespace sluice {

struct JobOptions {
  std::string path;
  std::vector<std::string> overrides;  // KEY=VALUE
  std::vector<std::string> disabled_passes;
  std::optional<std::string> dump_folder;
  // If the run is to resume: the tensors of its checkpoint, if it has one.
  std::optional<std::set<std::string>> resumed;
};

// Checks the file, but not the files that it names, and returns its `launch.nproc_per_node`.
absl::StatusOr<int> RanksOfJob(const JobOptions& options);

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

// Every rank calls these three. Rank 0 writes the files and prints to stdout, and its RunOptions hold for
// all, apart from the folder's path. All ranks get the same error, which is OutOfRange if training diverged.
absl::Status RunJob(const JobOptions& options, const RunOptions& flags, const Cluster& cluster);
absl::Status BenchJob(const JobOptions& options, bool data_only, const Cluster& cluster);
// As BenchJob, and prints each kernel's time first.
absl::Status ProfileJob(const JobOptions& options, const Cluster& cluster);

// For a signal handler on any one rank: makes all ranks of RunJob save the same step and return OK.
void InterruptRun(int signal);
// The signal, to whichever rank, for which RunJob left work undone. 0 if it did not.
int InterruptingSignal();

// These two run in this process alone. The job may lack the keys of training, or be just an .onnx file.
absl::Status InferJob(const JobOptions& options, const std::string& input_path,
                      const std::string& output_path);
absl::Status BenchInference(const JobOptions& options);

// Prints the plan for this many ranks, or for the job's own number. Reads only the headers of data files.
absl::Status PlanJob(const JobOptions& options, std::optional<int> ranks, bool json);
// The same as a web page.
absl::Status DrawPlan(const JobOptions& options, std::optional<int> ranks);

struct DoctorOptions {
  DeviceKind device = DeviceKind::kAuto;
  std::optional<int> threads;
  bool calibrate = false;
};

// One for each GPU, or else two. It starts no threads, so a launcher may ask.
int RanksOfDoctor(const DoctorOptions& options);
// Every rank calls it. Rank 0 prints the findings, and saves the rates that calibration measures.
absl::Status Doctor(const DoctorOptions& options, std::string_view version, const Cluster& cluster);

}  // namespace sluice
