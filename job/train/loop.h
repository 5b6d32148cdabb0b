// The training loop, with its evaluations and checkpoints.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "job/cluster.h"
#include "job/io/safetensors_file.h"
#include "job/program.h"
#include "job/train/leaderboard.h"
#include "job/train/run_folder.h"
#include "job/train/time_account.h"
#include "job/train/training_job.h"

namespace sluice {

struct RunContext {
  const TrainingJob& job;
  const Cluster& cluster;
  RunFolder& folder;  // Started, on rank 0.
  TimeAccount& time;
  Leaderboard& leaderboard;  // Only rank 0's has seen evaluations.
  bool trace = false;
  Notes notes;  // For its checkpoints.
  SavedForm form;
  // The steps that the program has behind it, and the checkpoint that they are from.
  int64_t done = 0;
  std::string checkpoint;
  int64_t end = 0;  // The last step: the job's, unless the run has stopped early.
  bool logs = false;

  void Log(std::string_view line) const;
};

struct RunEnd {
  Program program;
  int signal = 0;              // To whichever rank, for which work was left undone.
  bool lacks_weights = false;  // The run had finished, and left no checkpoint.
};

// Every rank calls it. Ends when the job does, or diverges, or meets bad data, or is interrupted.
absl::StatusOr<RunEnd> RunLoop(const RunContext& run, Program program);

}  // namespace sluice
