// Layer norm, RMS norm and group norm.
//
// The first two ops treat each row, along the last axis, by itself: xhat = (x - mean) / sqrt(mean((x -
// mean)^2) + `eps`), where the mean of x counts as 0 unless `centered`. They are right for values such as
// 10000 +- 1. x, y, dy and dx are all f32, f16 or bf16, and are computed in f32. The rest are f32 vectors, a
// row long.
#pragma once

#include <optional>

#include "core/graph/graph.h"

namespace sluice::ops {

struct RowNormAttrs {
  double eps = 0;
  bool centered = false;
  std::optional<DType> narrow;
};

// (x, gamma, beta) -> y = xhat * gamma + beta. y may be written over x.
extern const OpDef kRowNorm;
// (dy, x, gamma) -> (dx, dgamma, dbeta). It works the statistics out again, as it has to read the row anyway.
// dx may be written over dy or x.
extern const OpDef kRowNormGrad;

// If the Target `absorbs_neighbours` and x is f32:
// - `narrow`, a 16-bit DType, is the type of y, or of a copy of dx that is the gradient's fourth output.
// - dy may have 16 bits.
// - The gradient may have a fourth input like x, which is added to dx, and over which dx may be written.

// Over the last axis. `gamma` and `beta` have its size; either may be kNoValue.
ValueId LayerNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps);
ValueId RmsNorm(Graph& graph, ValueId x, ValueId gamma, double eps);

// ---- group_norm.cc. x is [N,C,...], channels-last, and of any float type, as are y, dy and dx. The rest are
// f32. Each sample's channels form `groups` equal runs, each of which is centered and scaled as a row is.

struct GroupNormAttrs {
  int64_t groups = 1;
  double eps = 0;
};
// (x, gamma [C], beta [C]) -> y, which may be written over x.
extern const OpDef kGroupNorm;
// (dy, x, gamma) -> (dx, each sample's dgamma [N,C], likewise dbeta). dx may be written over dy or x.
extern const OpDef kGroupNormGrad;

}  // namespace sluice::ops
