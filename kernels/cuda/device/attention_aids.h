// The arguments of the kernels that run before and after cuDNN's attention. Elements have 16 bits.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/attention.h"

namespace sluice::cuda {

// By one thread. Each step, attention and share gets a seed of its own.
struct SeedAttention : AttentionOperands {
  uint64_t* seed = nullptr;
  uint64_t* seed_offset = nullptr;
};

// By a warp for each query of each sample. A query is blind if it sees no key.
struct AttentionBias : AttentionOperands {
  void* bias = nullptr;  // [B,T,S]: 0 where a query sees a key, and otherwise -inf.
  // One of these is null.
  uint8_t* blind = nullptr;          // [B,T]
  float* finite_log_sums = nullptr;  // With 0 for the blind, since cuDNN would subtract -inf from -inf.
};
struct WriteAttentionBias : AttentionBias {};
// cuDNN does not say what it gives them.
struct ClearBlindQueries : AttentionBias {};

// By a thread for 16 bytes of a key. cuDNN multiplies what is masked by 0, and a cache's unused part may hold
// NaN. So these row-major copies have zeros there.
struct CopySeenKeys : AttentionOperands {
  void* seen_keys = nullptr;
  void* seen_values = nullptr;
};

#define SLUICE_ATTENTION_AIDS(X) \
  X(SeedAttention, 1)            \
  X(WriteAttentionBias, 1)       \
  X(ClearBlindQueries, 1)        \
  X(CopySeenKeys, 1)

}  // namespace sluice::cuda
