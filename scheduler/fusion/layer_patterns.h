// What batch norm, pooling and scatter take over from their neighbours, on every back end.
#pragma once

#include "scheduler/rewrite/rewriter.h"

namespace sluice {

void ApplyLayerPatterns(Rewriter& rewriter);

}  // namespace sluice
