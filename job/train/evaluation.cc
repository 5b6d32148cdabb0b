#include "job/train/evaluation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "job/nn/figures.h"
#include "job/train/training_job.h"

namespace sluice {

std::optional<bool> Evaluation::HigherIsBetter(std::string_view figure) {
  if (figure == "accuracy" || figure == "top5" || figure == "miou") return true;
  if (figure.substr(0, figure.find('/')) == kEvalLoss || figure == "perplexity") return false;
  return std::nullopt;
}

void Evaluation::Add(int64_t rows, const Tensors& outputs) {
  const auto number = [&](const std::string& name, double otherwise) {
    return outputs.contains(name) && outputs.at(name).size() == 1 ? outputs.at(name).At(0) : otherwise;
  };
  const double count = number(kCount, static_cast<double>(rows));
  count_ += count;
  for (const auto& [name, tensor] : outputs) {
    const bool for_each_class = name == kIntersections || name == kUnions;
    if (name == kCount || name == kTargetsSeen || name.ends_with(kCountSuffix) ||
        (tensor.size() != 1 && !for_each_class))
      continue;
    if (for_each_class || name == kCorrect || name == kCorrectOfFive) {
      std::vector<double>& sums = sums_[name];
      sums.resize(tensor.size());
      for (int64_t i = 0; i < tensor.size(); ++i) sums[i] += tensor.At(i);
      continue;
    }
    const double weight = number(name + kCountSuffix,
                                 name == kLoss || name == kLogPerplexity ? count : static_cast<double>(rows));
    means_[name].sum += tensor.At(0) * weight;
    means_[name].count += weight;
  }
}

double Evaluation::Loss() const {
  std::optional<double> total;
  for (const auto& [name, mean] : means_) {
    if (sums_parts_ && name.starts_with(kLossPart))
      total = total.value_or(0) + (mean.count > 0 ? mean.sum / mean.count : 0);
  }
  return total.value_or(means_.at(kLoss).sum / means_.at(kLoss).count);
}

// Over the classes that were there or were predicted.
double Evaluation::MeanIntersectionOverUnion() const {
  const std::vector<double>& both = sums_.at(kIntersections);
  const std::vector<double>& either = sums_.at(kUnions);
  Mean mean;
  for (size_t i = 0; i < std::min(both.size(), either.size()); ++i) {
    if (either[i] > 0) mean = {mean.sum + both[i] / either[i], mean.count + 1};
  }
  return mean.sum / mean.count;
}

Figures Evaluation::figures() const {
  Figures all{{kEvalLoss, Loss()}};
  if (sums_.contains(kCorrect)) all.emplace_back("accuracy", sums_.at(kCorrect)[0] / count_);
  if (sums_.contains(kCorrectOfFive)) all.emplace_back("top5", sums_.at(kCorrectOfFive)[0] / count_);
  if (sums_.contains(kIntersections) && sums_.contains(kUnions))
    all.emplace_back("miou", MeanIntersectionOverUnion());
  for (const auto& [name, mean] : means_) {
    if (name == kLogPerplexity) {
      all.emplace_back("perplexity", std::exp(mean.sum / mean.count));
    } else if (name != kLoss) {
      all.emplace_back("eval_" + name, mean.sum / mean.count);
    }
  }
  return all;
}

std::string Evaluation::Summary() const {
  if (count_ == 0) return "every evaluation target is ignored";
  std::string text;
  if (sums_.contains(kCorrect)) {
    const double correct = sums_.at(kCorrect)[0];
    text = absl::StrFormat("accuracy %.2f%% (%.0f of %.0f), ", 100 * correct / count_, correct, count_);
  }
  absl::StrAppendFormat(&text, "evaluation loss %.4f", Loss());
  for (const auto& [name, value] : figures()) {
    if (name == "top5" || name == "miou") absl::StrAppendFormat(&text, ", %s %.2f%%", name, 100 * value);
    if (name == "perplexity") absl::StrAppendFormat(&text, ", perplexity %.2f", value);
  }
  return text;
}

}  // namespace sluice
