// The training loop of `sluice run`, for a model in C++.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/builder.h"
#include "job/source.h"

namespace sluice {

// They have the names and meanings of the keys and flags of `sluice run`, which errors quote.
struct TrainerOptions {
  struct Data {
    OpenedSource train = nullptr;
    std::optional<OpenedSource> eval;
    int64_t batch = 0;
    bool shuffle = true;
    bool drop_last = true;
    std::optional<int64_t> eval_samples;
    // These mix the column "input". In training, "target" then reaches the model as probabilities of
    // `classes`.
    double mixup = 0;
    double cutmix = 0;
    int64_t classes = 0;
  };
  struct Checkpoints {
    std::optional<int64_t> every;
    int keep = 2;
    std::string best;
    std::optional<bool> higher_is_better;  // Needed if `best` is one of the model's own outputs.
  };

  std::string out;  // The run's folder.
  Data data;
  // Give one of these two.
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  std::optional<int64_t> eval_every;
  std::optional<int64_t> early_stopping;
  Checkpoints checkpoint;
  std::string weights;  // The first ones, for Program::LoadWeights.
  bool resume = false;
  bool overwrite = false;
};

// Trains, evaluates and saves, with a progress line, metrics.jsonl and TensorBoard's events, and returns the
// trained program. Every rank calls it, and gets the same error.
//
// The source's columns become the inputs of the job's entries that have a loss, so they declare none. A step
// runs each of those in turn, on one batch. Their scalar outputs are recorded; in evaluation, the first's are
// averaged over the samples.
//
// Meanwhile SIGHUP, SIGINT, SIGTERM and SIGUSR1 make the run save, and return Cancelled.
absl::StatusOr<Program> Train(const JobBuilder& job, const TrainerOptions& options,
                              const Cluster& cluster = {});

}  // namespace sluice
