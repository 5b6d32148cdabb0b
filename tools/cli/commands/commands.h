// What `sluice run`, `infer`, `generate`, `bench`, `plan`, `preview` and `doctor` do.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/cluster.h"
#include "job/generator.h"
#include "job/setup/job_options.h"
#include "job/train/run.h"

namespace sluice {

// Checks the file, but not the files that it names, and returns its `launch.nproc_per_node`.
absl::StatusOr<int> RanksOfJob(const JobOptions& options);

// Every rank calls these two. Rank 0 writes the files and prints to stdout, and its RunOptions hold for
// all, apart from the folder's path. All ranks get the same error, which is OutOfRange if training diverged.
// `signal` gets the one for which work was left undone, or 0.
absl::Status RunJob(const JobOptions& options, const RunOptions& flags, const Cluster& cluster,
                    int* signal = nullptr);
// With `profile`, it prints each kernel's time first.
absl::Status BenchJob(const JobOptions& options, bool data_only, const Cluster& cluster,
                      bool profile = false);

// These two run in this process alone. The job may lack the keys of training, or be just an .onnx file.
absl::Status InferJob(const JobOptions& options, const std::string& input_path,
                      const std::string& output_path);
absl::Status BenchInference(const JobOptions& options, bool profile = false);

enum class PlanForm : uint8_t { kText, kWithKernels, kJson, kPage };

// Prints the plan for this many ranks, or for the job's own number. Reads only the headers of data files, but
// all of a text or chat.
absl::Status PlanJob(const JobOptions& options, std::optional<int> ranks, PlanForm form);

// Shows the first samples of data.train, or of data.eval, as the model will get them. Images go to a PNG.
absl::Status PreviewJob(const JobOptions& options, bool evaluation, const std::string& output_path);

struct GenerateOptions {
  std::vector<std::string> prompts;
  bool chat = false;
  std::optional<std::string> system;
  Sampling sampling;
  int prompt_tokens = 256;  // For timing.
};
// Every rank calls these two. One prompt's text is streamed; of several, each is printed as a JSON string.
absl::Status GenerateText(const JobOptions& job, const GenerateOptions& options, const Cluster& cluster);
absl::Status BenchGeneration(const JobOptions& job, const GenerateOptions& options, const Cluster& cluster);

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
