// The vector type of the instruction set being compiled, which the build names in SLUICE_ISA.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/vector/loops.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kLanes = SLUICE_LANES;
// With kTileRows rows, the sums of a panel fill three quarters of the registers.
inline constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
inline constexpr int64_t kPanelWidth = int64_t{kPanelVectors} * kLanes;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

SLUICE_PORTABLE Vector Load(const float* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}
SLUICE_PORTABLE void Store(const Vector& vector, float* to) { memcpy(to, &vector, sizeof vector); }

// The first `count` lanes, which may be all; the others load as zeros.
SLUICE_PORTABLE Vector LoadFirst(const float* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
  return Load(lanes);
}
SLUICE_PORTABLE void StoreFirst(const Vector& vector, int64_t count, float* to) {
  if (count >= kLanes) return Store(vector, to);
  float lanes[kLanes];
  Store(vector, lanes);
  for (int64_t i = 0; i < count; ++i) to[i] = lanes[i];
}

SLUICE_PORTABLE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
SLUICE_PORTABLE int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

// The floats in each row of the panel that begins at `column`.
SLUICE_PORTABLE int64_t PanelPitch(const Panels& panels, int64_t column) {
  return Min(kPanelWidth, (panels.width - column + kLanes - 1) / kLanes * kLanes);
}

extern const ElementLoops kElementLoops;
extern const ByElement<BatchNormLoops> kBatchNormLoops;
extern const ByElement<PoolLoops> kPoolLoops;
extern const GemmLoops kGemmLoops;
extern const WinogradLoops kWinogradLoops;
extern const SamplingLoops kSamplingLoops;
extern const CrossEntropyLoops kCrossEntropyLoops;
extern const NormLoops kNormLoops;
extern const AttentionLoops kAttentionLoops;
RandomLoop FillRandom;

}  // namespace sluice::cpu::SLUICE_ISA
