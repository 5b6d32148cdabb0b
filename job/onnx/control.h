// If and Loop, which are decided while compiling, like shapes.
#pragma once

#include <functional>

#include "job/onnx/call.h"

namespace sluice::onnx {

// Adds a subgraph's nodes for these inputs, and gives its outputs.
using SubgraphImporter = std::function<Lowered(const Subgraph& subgraph, const ValueIds& inputs)>;

// The branch that is taken, or the body once for each trip.
Lowered Unroll(const Call& call, const SubgraphImporter& add);

// Refuses more nodes than a model's subgraphs may unroll to.
absl::Status CheckUnrolled(double nodes);

}  // namespace sluice::onnx
