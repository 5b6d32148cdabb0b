// What `sluice run`, `infer`, `bench`, `plan` and `doctor` do.
#pragma once

#include <optional>
#include <string>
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
};

// Checks the file, but not the files that it names, and returns its `launch.nproc_per_node`.
absl::StatusOr<int> RanksOfJob(const JobOptions& options);

struct RunOptions {
  std::optional<std::string> folder;  // runs/<the job file's name> by default.
  bool overwrite = false;
  bool trace = false;
};

// Every rank calls these two. Rank 0 writes the files and prints to stdout; all ranks get the same error.
absl::Status RunJob(const JobOptions& options, const RunOptions& run, const Cluster& cluster);
absl::Status BenchJob(const JobOptions& options, bool data_only, const Cluster& cluster);

// These two run in this process alone. The job may lack the keys of training, or be just an .onnx file.
absl::Status InferJob(const JobOptions& options, const std::string& input_path,
                      const std::string& output_path);
absl::Status BenchInference(const JobOptions& options);

// Prints the plan for this many ranks, or for the job's own number. Reads only the headers of data files.
absl::Status PlanJob(const JobOptions& options, std::optional<int> ranks, bool json);

struct DoctorOptions {
  DeviceKind device = DeviceKind::kAuto;
  std::optional<int> threads;
  bool calibrate = false;
};

// One for each GPU, or else two. It starts no threads, so a launcher may ask.
int RanksOfDoctor(const DoctorOptions& options);
// Every rank calls it. Rank 0 prints the findings, and saves the rates that calibration measures.
absl::Status Doctor(const DoctorOptions& options, const Cluster& cluster);

}  // namespace sluice
