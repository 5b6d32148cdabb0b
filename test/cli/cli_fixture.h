// Drives the real `sluice` command, with its real child processes.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "test/job/files/scratch.h"

namespace sluice {

using Words = std::vector<std::string>;

struct Outcome {
  int status;
  std::string output;  // stdout and stderr together.
};

class CliTest : public ScratchTest {
 protected:
  // Trains a 4-5-3 MLP on train.st in batches of 8, for 3 steps. SetUp writes it as job.yaml.
  static constexpr char kJob[] = R"(model:
  mlp: {widths: [4, 5, 3]}
data:
  train: {tensors: {path: train.st}}
  batch: 8
optimizer:
  sgd: {lr: 0.1, momentum: 0.9}
steps: 3
)";

  // Also writes 21 random samples as train.st.
  void SetUp() override;

  // The body of a ChildProcess that becomes the command.
  std::function<int()> Command(Words words) const;
  Outcome Sluice(const Words& words) const;
  // Runs RunWords, and expects success.
  Outcome Train(const std::string& out, int ranks, const Words& overrides = {}) const;
};

// To run job.yaml into the folder `out`. Each override is KEY=VALUE, or a flag.
Words RunWords(const std::string& out, int ranks, const Words& overrides = {});
Words Plus(Words words, const Words& more);
// Their rows, times apart, and their models must have the same bits.
void ExpectSameRun(const std::string& folder, const std::string& undisturbed);
std::array<pid_t, 2> TwoRanksOf(pid_t launcher);

// Four random features and one of three classes for each sample.
void WriteSamples(const std::string& path, int64_t samples);
void Save(const std::string& path, const Tensors& tensors);
Tensors WeightsOf(const std::string& folder);

// The values of `key` in those JSON lines that have it, with NaN for null. Every line must be JSON.
std::vector<double> JsonValues(const std::string& lines, const std::string& key);
std::vector<double> Metric(const std::string& folder, const std::string& key);
// The names in a run's folder, with that of an event file cut before its time.
Words FilesOfRun(const std::string& folder);
std::string LastLine(const std::string& output);

}  // namespace sluice
