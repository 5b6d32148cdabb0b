// A model's last product together with the class sums of its logits. The kernels make the logits a piece of
// rows at a time, so that those of a whole batch never exist.
#pragma once

#include "core/ops/cross_entropy.h"
#include "core/ops/ops.h"

namespace sluice::ops {

struct HeadAttrs {
  ClassSumsAttrs sums;
  bool classes_first = false;  // w is [V,D], not [D,V].
  bool bias = false;
  Rounding rounding;
  // The gradients that it gives.
  bool dx = false;
  bool dw = false;
  bool dbias = false;
  std::optional<int64_t> piece_rows;  // For tests. Otherwise the back end chooses.

  bool differentiates() const { return dx || dw || dbias; }
};

// (x [R,D], w, labels [R], `bias` [V]) -> the four class sums, each [R,G], of the logits x w + bias. D is not
// 0. The operands have one float type, but an f32 x may have a 16-bit w. The logits may be rounded to x's
// type.
//
// If it `differentiates`, (dtop, dlog_sum, dpicked) follow the inputs, and the gradients follow the sums, in
// f32. A row with a negative label is left out: its sums are 0, and it passes no gradient.
extern const OpDef kHead;

inline constexpr size_t kHeadLabels = 2;  // Among the inputs.
inline constexpr size_t kHeadSums = 4;    // So many outputs.
inline constexpr size_t kHeadSumGradients = 3;

// What a kernel writes and reads of logits that are none of its operands. 0 for any other op.
int64_t LogitsTraffic(const KernelSpec& spec);

}  // namespace sluice::ops
