// How a head is cut into pieces, and what its workspace holds.
#pragma once

#include "core/backend/kernel_spec.h"

namespace sluice::cuda {

struct HeadSizes {
  explicit HeadSizes(const KernelSpec& spec);

  int64_t piece_rows = 0;  // Of all pieces but the last.
  // Offsets into the workspace, which begins with a piece's logits.
  int64_t ones = 0;
  int64_t sum_gradients = 0;  // Copies of the three, this far apart:
  int64_t sum_bytes = 0;
  int64_t wide_weight = 0;  // If x is f32 and the weight is not.
  int64_t end = 0;          // The products have the rest.
};

}  // namespace sluice::cuda
