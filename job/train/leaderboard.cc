#include "job/train/leaderboard.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/hash.h"
#include "core/base/plural.h"
#include "job/config/scalars.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

// Of the best model's file, and of a checkpoint.
constexpr char kBestValue[] = "best value";
constexpr char kBestStep[] = "best step";
constexpr char kYardstick[] = "best by";
constexpr char kFirstStep[] = "best since";

std::string FigureOf(const TrainerOptions& options) {
  return options.checkpoint.best.empty() ? kEvalLoss : options.checkpoint.best;
}

uint64_t HashOfWhatIsMeasured(const Notes& notes) {
  uint64_t hash = StableHash("");
  for (const char* key :
       {"model", "model.onnx.graph", "loss", "data.eval.samples", "data.eval.values", "data.eval.contents"})
    hash = StableHash(notes.contains(key) ? notes.at(key) + "\n" : "\n", hash);
  return hash;
}

}  // namespace

std::optional<bool> HigherIsBetter(const TrainerOptions& options) {
  if (options.checkpoint.higher_is_better) return options.checkpoint.higher_is_better;
  return Evaluation::HigherIsBetter(absl::StripPrefix(FigureOf(options), absl::StrCat(kAverageEntry, "_")));
}

Leaderboard::Leaderboard(const TrainingJob& job, const Notes& notes)
    : figure_(FigureOf(job.options())),
      higher_is_better_(HigherIsBetter(job.options()).value_or(false)),
      keeps_best_(!job.options().checkpoint.best.empty()),
      patience_(job.options().early_stopping),
      yardstick_(absl::StrCat(higher_is_better_ ? "highest " : "lowest ", figure_, " on ",
                              absl::Hex(HashOfWhatIsMeasured(notes)))) {}

void Leaderboard::ResumeFrom(const Notes& checkpoint, int64_t step, bool evaluates_again) {
  if (!checkpoint.contains(kYardstick)) return;
  if (checkpoint.at(kYardstick) != yardstick_ || !checkpoint.contains(kFirstStep) ||
      !absl::SimpleAtoi(checkpoint.at(kFirstStep), &first_step_))
    first_step_ = evaluates_again ? step : step + 1;
}

void Leaderboard::AddToNotes(Notes& notes) const {
  notes[kYardstick] = yardstick_;
  notes[kFirstStep] = absl::StrCat(first_step_);
}

bool Leaderboard::Beats(double value, std::optional<double> other) const {
  return std::isfinite(value) && (!other || (higher_is_better_ ? value > *other : value < *other));
}

void Leaderboard::Count(int64_t step, double value) {
  ++misses_;
  if (!Beats(value, best_)) return;
  best_ = value;
  best_step_ = step;
  misses_ = 0;
}

void Leaderboard::Recall(const RunFolder& folder, int64_t last_step) {
  best_ = saved_ = std::nullopt;
  misses_ = 0;
  if (!needed()) return;
  std::ifstream rows(folder.metrics_path());
  for (std::string line; std::getline(rows, line);) {
    if (!absl::StrContains(line, kEvalLoss)) continue;
    const auto row = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (row.contains(figure_) && row.contains("step") && row["step"].is_number() &&
        row["step"] >= first_step_ && row["step"] <= last_step)
      Count(row["step"].get<int64_t>(), row[figure_].is_number() ? row[figure_].get<double>() : NAN);
  }
  absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(folder.best_model_path());
  if (double value = 0; file.ok() && file->metadata[kYardstick] == yardstick_ &&
                        absl::SimpleAtod(file->metadata[kBestValue], &value))
    saved_ = value;
  saved_is_stale_ = keeps_best_ && file.ok() && !saved_;
}

std::optional<Metadata> Leaderboard::See(int64_t step, const Figures& figures) {
  const auto figure = std::ranges::find(figures, figure_, &Figures::value_type::first);
  const double value = figure != figures.end() ? figure->second : NAN;
  Count(step, value);
  if (!keeps_best_ || !Beats(value, saved_)) return std::nullopt;
  saved_ = value;
  return Metadata{
      {kYardstick, yardstick_}, {kBestValue, FormatNumber(value)}, {kBestStep, absl::StrCat(step)}};
}

WeightSet Leaderboard::weight_set() const {
  return figure_.starts_with(kAverageEntry) ? WeightSet::kAverage : WeightSet::kCurrent;
}

std::string Leaderboard::DescribeStop() const {
  return absl::StrCat("stopped early: ", figure_, " was best after step ", best_step_, ", ",
                      Plural(misses_, "evaluation"), " ago");
}

}  // namespace sluice
