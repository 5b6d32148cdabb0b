// Which evaluation of a run was the best. A resumed run learns that again from metrics.jsonl and from the
// best model's file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/io/safetensors_file.h"
#include "job/train/evaluation.h"
#include "job/train/training_job.h"

namespace sluice {

// Only evaluations by one yardstick are compared: the same figure, of the same model's loss on the same
// samples.
class Leaderboard {
 public:
  // `notes` describe the job. It needs a direction for its figure.
  Leaderboard(const TrainingJob& job, const Notes& notes);

  // With a checkpoint's notes and step, at which the run may evaluate again.
  void ResumeFrom(const Notes& checkpoint, int64_t step, bool evaluates_again);
  void AddToNotes(Notes& notes) const;
  // Forgets all evaluations but the folder's own, up to this step.
  void Recall(const RunFolder& folder, int64_t last_step);

  // If they beat the saved model, and the job keeps its best, returns what the new file should say.
  std::optional<Metadata> See(int64_t step, const Figures& figures);

  bool needed() const { return keeps_best_ || patience_; }
  // The folder's best model was chosen by another yardstick, and must make way.
  bool saved_is_stale() const { return saved_is_stale_; }
  bool stops() const { return patience_ && misses_ >= *patience_; }
  WeightSet weight_set() const;
  std::string DescribeStop() const;

 private:
  bool Beats(double value, std::optional<double> other) const;
  void Count(int64_t step, double value);

  std::string figure_;
  bool higher_is_better_;
  bool keeps_best_;
  std::optional<int64_t> patience_;
  std::string yardstick_;
  int64_t first_step_ = 0;  // That was evaluated by it.
  std::optional<double> best_;
  int64_t best_step_ = 0;
  int64_t misses_ = 0;           // Evaluations since that one.
  std::optional<double> saved_;  // It may be from steps that a resumed run has yet to repeat.
  bool saved_is_stale_ = false;
};

// For the job's checkpoint.best, or else its loss. None if only the model knows, and the options do not say.
std::optional<bool> HigherIsBetter(const TrainerOptions& options);

}  // namespace sluice
