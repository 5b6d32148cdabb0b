// Layer norm and RMS norm.
#pragma once

#include "core/graph.h"

namespace sluice::ops {

extern const OpDef kRowNorm;
extern const OpDef kRowNormGrad;

// Over the last axis. `gamma` and `beta` have its size; either may be kNoValue.
ValueId LayerNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps);
ValueId RmsNorm(Graph& graph, ValueId x, ValueId gamma, double eps);

}  // namespace sluice::ops
