// Losses and metrics. Each is one scalar for the whole batch, over all ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "job/scope.h"

namespace sluice {

// A class target with this value adds nothing to a loss or a count.
inline constexpr int64_t kIgnoredTarget = -100;

struct CrossEntropyOptions {
  // As in PyTorch: this share of each target, from 0 to 1, is spread evenly over all classes.
  double label_smoothing = 0;
  std::vector<double> class_weights;  // One for each class, if any.
  std::optional<int64_t> ignore;      // A further label that counts as kIgnoredTarget.
  int64_t class_axis = -1;            // Of the logits. PyTorch's is 1.
};

// Targets are integers, in the shape of the logits without their classes; one out of range is an error. The
// result is the mean over those that count, weighted by their classes, or 0 if there are none. Or else
// targets are probabilities like the logits, and it is the mean over all rows.
Value CrossEntropy(Value logits, Value targets, const CrossEntropyOptions& options = {},
                   Caller caller = Caller::current());

// Means over all elements. The shapes must be equal.
Value MeanSquaredError(Value predictions, Value targets, Caller caller = Caller::current());
Value MeanAbsoluteError(Value predictions, Value targets, Caller caller = Caller::current());
Value Huber(Value predictions, Value targets, double delta = 1, Caller caller = Caller::current());
Value BinaryCrossEntropy(Value logits, Value targets, Caller caller = Caller::current());

struct DiceOptions {
  std::optional<int64_t> ignore;
  int64_t class_axis = -1;
};
// 1 - (2 sum(p t) + 1) / (sum(p) + sum(t) + 1), with the sums over one sample and class, and then the mean.
// Integer targets are as for CrossEntropy, and p is a softmax. With targets like the logits, p is a sigmoid.
Value Dice(Value logits, Value targets, const DiceOptions& options = {}, Caller caller = Caller::current());

// A classifier's outputs as the trainer reads them: the cross-entropy as "loss", and in evaluation, where it
// is not smoothed, the sums behind accuracy, top5 and miou.
Outputs Classification(const Scope& scope, Value logits, Value targets, CrossEntropyOptions options = {});

struct BinaryOptions {
  std::optional<int64_t> ignore;
  std::optional<int64_t> class_axis;  // For miou, of masks.
};
// The same where each logit is a yes or no of its own: the binary cross-entropy of the targets that are not
// ignored.
Outputs BinaryClassification(const Scope& scope, Value logits, Value targets,
                             const BinaryOptions& options = {});

// As i64: the targets that are not ignored, and those that are their row's first maximum.
Value CountTargets(Value targets, Caller caller = Caller::current());
Value CountCorrect(Value logits, Value targets, Caller caller = Caller::current());

}  // namespace sluice
