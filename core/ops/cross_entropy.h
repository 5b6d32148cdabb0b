// Cross-entropy over classes that ranks may share among them.
#pragma once

#include "core/graph.h"

namespace sluice::ops {

extern const OpDef kClassSums;
extern const OpDef kClassSumsGrad;

}  // namespace sluice::ops
