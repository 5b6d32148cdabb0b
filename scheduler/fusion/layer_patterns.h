// What batch norm and pooling take over from their neighbours, on every back end.
#pragma once

#include "scheduler/rewrite/rewriter.h"

namespace sluice {

void ApplyLayerPatterns(Rewriter& rewriter);

}  // namespace sluice
