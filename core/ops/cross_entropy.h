// Cross-entropy over classes that ranks may share among them.
//
// Both ops cut the last axis of the logits, [...,V], into G `parts` by ShareOf. A rank may hold just one of
// them; the logits here are those of the classes from `start` on. The logits and their gradient are f32, f16
// or bf16, and are computed in f32. Labels are i64 [...], and may have any value. All else is [...,G].
//
// If the Target `absorbs_neighbours`, the last `padding` elements of each row may be no classes. Their
// gradient is 0.
#pragma once

#include "core/graph/graph.h"

namespace sluice::ops {

struct ClassSumsAttrs {
  int64_t parts = 1;
  int64_t start = 0;
  int64_t padding = 0;
};

// (logits, labels) -> (top, log_sum, picked, i64 best), for each part of each row:
// - top is the greatest logit, and best the first class that has it. A NaN counts as the greatest.
// - log_sum = log(sum(exp(logit - top))). Kept apart from top, it loses no digits to large logits.
// - picked is the label's logit, or 0 if the label is not in the part.
// A part with no logit above -inf has the top -inf, the log_sum 0, and as best the class where it begins.
extern const OpDef kClassSums;

// (logits, labels, top, log_sum, best, dtop, dlog_sum, dpicked) -> dlogits, which may be written over the
// logits: dlog_sum * exp(logit - top - log_sum), plus dtop - dlog_sum at best, plus dpicked at the label. The
// first term is 0 wherever dlog_sum is 0 or top is -inf.
extern const OpDef kClassSumsGrad;

// These give one value for each row. Up to `parts` ranks may share the classes, and then exchange only a few
// numbers for each row.

// In f32: -log softmax(logits)[label]. It is 0 for the label `ignored`, and NaN for any other out of range.
ValueId CrossEntropies(Graph& graph, ValueId logits, ValueId labels, int64_t ignored, int parts);
// The greatest logit, and log(sum(exp(logit - that))). These two keep the last axis, with size 1.
std::pair<ValueId, ValueId> LogSumExp(Graph& graph, ValueId logits, int parts);
// Whether the label is the first class with the greatest logit.
ValueId AreBest(Graph& graph, ValueId logits, ValueId labels, int parts);

}  // namespace sluice::ops
