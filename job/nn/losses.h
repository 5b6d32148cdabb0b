// Losses and metrics. Each is one scalar for the whole batch, over all ranks.
#pragma once

#include <cstdint>

#include "job/scope.h"

namespace sluice {

// A class target with this value adds nothing to a loss or a count.
inline constexpr int64_t kIgnoredTarget = -100;

struct CrossEntropyOptions {
  // As in PyTorch: this share of each target, from 0 to 1, is spread evenly over all classes.
  double label_smoothing = 0;
};

// The mean over the targets that count, or 0 if there are none. Logits are [...,classes] and targets
// are integers [...]. A target out of range is an error.
Value CrossEntropy(Value logits, Value targets, const CrossEntropyOptions& options = {},
                   Caller caller = Caller::current());

// The mean over all elements. The shapes must be equal.
Value MeanSquaredError(Value predictions, Value targets, Caller caller = Caller::current());

// As i64: the targets that are not ignored, and those that are their row's first maximum.
Value CountTargets(Value targets, Caller caller = Caller::current());
Value CountCorrect(Value logits, Value targets, Caller caller = Caller::current());

}  // namespace sluice
