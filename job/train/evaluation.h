// The figures of one pass over the evaluation data.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/tensor.h"

namespace sluice {

using Figures = std::vector<std::pair<std::string, double>>;

inline constexpr char kEvalLoss[] = "eval_loss";

// Sums over batches, so that the result does not depend on how the samples were cut.
class Evaluation {
 public:
  // With `sums_parts`, the loss is that of its parts, which may each be a mean over other things.
  explicit Evaluation(bool sums_parts) : sums_parts_(sums_parts) {}
  // None for one of the model's own.
  static std::optional<bool> HigherIsBetter(std::string_view figure);

  void Add(int64_t rows, const Tensors& outputs);

  // The loss comes first.
  Figures figures() const;
  int64_t count() const { return static_cast<int64_t>(count_); }
  std::string Summary() const;

 private:
  struct Mean {
    double sum = 0;
    double count = 0;
  };

  double Loss() const;
  double MeanIntersectionOverUnion() const;

  bool sums_parts_;
  double count_ = 0;
  std::map<std::string, Mean> means_;
  std::map<std::string, std::vector<double>> sums_;
};

}  // namespace sluice
