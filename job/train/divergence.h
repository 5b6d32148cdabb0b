// Noticing that a run's numbers are no longer finite, and finding where that began.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "job/program.h"
#include "job/train/training_job.h"

namespace sluice {

// All ranks see the same outputs, so after the same steps they have the same verdict.
class DivergenceWatch {
 public:
  void See(int64_t step, const Tensors& outputs);
  // For the last step, once it is seen.
  void SeeEnd(int64_t step);
  // For weights that are not finite after this step.
  void SeeBrokenWeights(int64_t step);

  // In f16, once a step is seen: how many since the run's first were not skipped.
  std::optional<int64_t> updates() const { return updates_; }
  // Once true, always true.
  bool diverged() const { return !symptom_.empty(); }
  const std::string& symptom() const { return symptom_; }
  // The step in which, or just before which, to look for the cause.
  int64_t suspect() const { return suspect_; }
  // Whether that step, or the one before, has spoilt the weights.
  bool weights_are_spoilt() const { return weights_are_spoilt_; }

 private:
  void SeeSkipping(int64_t step, std::string symptom);

  int64_t bad_steps_ = 0;  // In a row.
  std::optional<int64_t> updates_;
  std::string symptom_;
  int64_t suspect_ = 0;
  bool weights_are_spoilt_ = true;
};

// By the rule of checkpoints: no NaN, and an infinity only in a weight that began with one, such as a mask.
bool IsSound(Program& program, const std::string& name, const Tensor& weight);

// Trains a program that has `done` steps behind it up to `suspect`, and checks every op of the last two
// steps. The sentence says which first gave a value that is not finite.
absl::StatusOr<std::string> FindCause(Program& program, const TrainingJob& job, int64_t done,
                                      int64_t suspect);

}  // namespace sluice
