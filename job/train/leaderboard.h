// Which evaluation of a run was the best. It keeps nothing of its own: a resumed run learns it again from
// metrics.jsonl and from the best model's file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/io/safetensors_file.h"
#include "job/train/run_folder.h"

namespace sluice {

class Leaderboard {
 public:
  // `figure` is a key of the evaluations' rows. The lowest wins, but of a share that is right the highest.
  explicit Leaderboard(std::string figure) : figure_(std::move(figure)) {}

  void Recall(const RunFolder& folder);
  // Takes an evaluation's row. If it beats the saved model, returns what the new file should say.
  std::optional<Metadata> See(std::string_view row);

  const std::string& figure() const { return figure_; }
  int64_t best_step() const { return best_step_; }
  int64_t misses() const { return misses_; }  // Evaluations since that one.

 private:
  bool Beats(double value, std::optional<double> other) const;
  // The figure, if the row has it.
  std::optional<double> Count(std::string_view row);

  std::string figure_;
  std::optional<double> best_;
  int64_t best_step_ = 0;
  int64_t misses_ = 0;
  std::optional<double> saved_;  // It may be from steps that a resumed run has yet to repeat.
};

}  // namespace sluice
