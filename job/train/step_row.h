// A training step's row of metrics.jsonl.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/train/report.h"
#include "job/train/training_job.h"

namespace sluice {

// Refuses an output that has the name of one of the trainer's figures, and a `checkpoint.best` that is none.
absl::Status CheckFigures(const TrainingJob& job, Program& program);

// Adds an entry's scalar outputs: its loss and rate first.
void AddOutputs(const std::string& entry, const Tensors& outputs, JsonLine& row);

class Throughput {
 public:
  Throughput(const TrainingJob& job, Program& program);
  void AddTo(JsonLine& row, int64_t samples, double milliseconds) const;

 private:
  int64_t tokens_per_sample_;
  std::optional<double> least_seconds_;  // For a sample, at the peak rate of all devices.
};

}  // namespace sluice
