// Pins, for a model that knows better than the planner. None changes a value, and each has no effect in a job
// without that kind of parallelism.
#pragma once

#include <cstdint>

#include "job/scope.h"

namespace sluice {

enum class MeshAxis : uint8_t { kData, kTensor };

// x, with `axis` split among the ranks along `over`. A parameter is then stored so.
Value Split(Value x, int64_t axis, MeshAxis over = MeshAxis::kTensor, Caller caller = Caller::current());
// x, whole on each of those ranks.
Value Replicate(Value x, MeshAxis over = MeshAxis::kTensor, Caller caller = Caller::current());
// x, computed or stored on this pipeline stage. Stages count from 0, in the order in which the model runs.
Value OnStage(Value x, int stage, Caller caller = Caller::current());

}  // namespace sluice
