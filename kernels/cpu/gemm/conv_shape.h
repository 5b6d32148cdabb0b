// The sizes of a convolution, whichever of its three ops is asked for.
#pragma once

#include <cstdint>

#include "kernels/cpu/vector/loops.h"

namespace sluice::cpu {

enum class ConvPass : uint8_t { kForward, kGradInput, kGradWeight };

struct ConvShape {
  int64_t batch = 1;
  Patches input;  // Its points are the output's pixels.
  int64_t out_channels = 1;
  int64_t groups = 1;
};

// A bias and a residual are known by their presence among a launch's inputs.
struct ConvOptions {
  bool packed = false;  // The weights are the result of kPack.
  bool relu = false;
  bool transposed_dy = false;   // For the weights' gradient: dy is stored as [channels, pixels].
  bool pairs = false;           // The operands are bf16. See MultipliesPairs.
  bool narrow = false;          // So is the result.
  DType weights = DType::kF32;  // Without `pairs` or `packed`. They are widened as each block is packed.
  bool adds = false;            // For the weights' gradient: it is added to what the result holds.
};

}  // namespace sluice::cpu
