#include "job/train/leaderboard.h"

#include <cmath>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "job/config/scalars.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

constexpr char kBestFigure[] = "best figure";
constexpr char kBestValue[] = "best value";
constexpr char kBestStep[] = "best step";

}  // namespace

bool Leaderboard::Beats(double value, std::optional<double> other) const {
  const std::string_view name = absl::StripPrefix(figure_, "ema_");
  const bool highest = name == "accuracy" || name == "top5" || name == "miou";
  return std::isfinite(value) && (!other || (highest ? value > *other : value < *other));
}

std::optional<double> Leaderboard::Count(std::string_view row) {
  const auto fields = nlohmann::json::parse(row, nullptr, /*allow_exceptions=*/false);
  if (!fields.contains(figure_) || !fields.contains("step") || !fields["step"].is_number())
    return std::nullopt;
  const double value = fields[figure_].is_number() ? fields[figure_].get<double>() : NAN;
  ++misses_;
  if (Beats(value, best_)) {
    best_ = value;
    best_step_ = fields["step"].get<int64_t>();
    misses_ = 0;
  }
  return value;
}

void Leaderboard::Recall(const RunFolder& folder) {
  std::ifstream rows(folder.metrics_path());
  for (std::string row; std::getline(rows, row);) {
    if (absl::StrContains(row, "\"eval_loss\"")) Count(row);
  }
  absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(folder.best_model_path());
  if (double value = 0; file.ok() && file->metadata[kBestFigure] == figure_ &&
                        absl::SimpleAtod(file->metadata[kBestValue], &value))
    saved_ = value;
}

std::optional<Metadata> Leaderboard::See(std::string_view row) {
  const std::optional<double> value = Count(row);
  if (!value || !Beats(*value, saved_)) return std::nullopt;
  saved_ = value;
  return Metadata{{kBestFigure, figure_},
                  {kBestValue, FormatNumber(*value)},
                  {kBestStep, absl::StrCat(nlohmann::json::parse(row)["step"].get<int64_t>())}};
}

}  // namespace sluice
