// The figures of one pass over the evaluation data.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/tensor.h"

namespace sluice {

using Figures = std::vector<std::pair<std::string, double>>;

// Sums over batches, so that the result does not depend on how the samples were cut.
class Evaluation {
 public:
  void Add(int64_t rows, const Tensors& outputs);

  // "eval_loss" comes first.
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

  double count_ = 0;
  std::map<std::string, Mean> means_;
  std::map<std::string, std::vector<double>> sums_;
};

}  // namespace sluice
