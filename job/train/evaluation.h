// The figures of one pass over the evaluation data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "job/setup/job_setup.h"
#include "job/train/report.h"

namespace sluice {

// Sums over batches, so that the result does not depend on how the samples were cut.
class Evaluation {
 public:
  void Add(int64_t rows, const Tensors& outputs) {
    const double count = outputs.contains(kCount) ? outputs.at(kCount).At(0) : static_cast<double>(rows);
    count_ += count;
    loss_ += outputs.at(kLoss).At(0) * count;
    if (outputs.contains(kCorrect)) correct_ = correct_.value_or(0) + outputs.at(kCorrect).At(0);
  }

  void AddSkipped(int64_t samples) { skipped_ = skipped_.value_or(0) + samples; }

  std::string Row(int64_t step) const {
    JsonLine row;
    row.Add("step", step).Add("eval_loss", loss_ / count_);
    if (correct_) row.Add("accuracy", *correct_ / count_);
    row.Add("count", static_cast<int64_t>(count_));
    if (skipped_) row.Add("skipped", *skipped_);
    return row.Finish();
  }

  std::string Summary() const {
    if (count_ == 0) return "every evaluation target is ignored";
    std::string loss = absl::StrFormat("evaluation loss %.4f", loss_ / count_);
    if (!correct_) return loss;
    return absl::StrFormat("accuracy %.2f%% (%.0f of %.0f), %s", 100 * *correct_ / count_, *correct_, count_,
                           loss);
  }

 private:
  double count_ = 0;
  double loss_ = 0;
  std::optional<double> correct_;
  std::optional<int64_t> skipped_;
};

}  // namespace sluice
