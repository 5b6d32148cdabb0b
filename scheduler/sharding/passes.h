// Passes that place the global graph on a mesh, and the one that then leaves a rank its part.
#pragma once

#include <vector>

#include "core/graph/graph.h"
#include "scheduler/options.h"
#include "scheduler/training/passes.h"

namespace sluice {

// Those that take `homes` decide only for the variables that it lacks.

// Gives the forward nodes and the model's variables their pipeline stages. In stages.cc.
void AssignStages(Graph& graph, const CompileOptions& options, const VariableHomes& homes);
// Pins attention's operands to a share of the sequence, and attention itself to a share of the heads. In
// context.cc.
void DivideSequences(Graph& graph, const Strategy& strategy, const VariableHomes& homes);
// Splits weights over the tensor axis, and pins what follows from that. In tensor_search.cc.
void SearchTensorAxis(Graph& graph, const CompileOptions& options, const VariableHomes& homes);
// Splits parameters over the axes that would have copies of them, as pinned or for Shard::kParameters, and
// gathers them for use. In zero.cc.
void ShardParameters(Graph& graph, const Strategy& strategy, const VariableHomes& homes);

// Pins each gradient to the part that a data rank updates. In zero.cc.
void ShardGradients(Graph& graph, const Strategy& strategy, std::vector<ParameterGradient>& gradients);

// Gives the remaining nodes a stage, and adds a transfer wherever a value is read on another. In
// transfers.cc.
void InsertTransfers(Graph& graph, int stages);

// Gives each value a Sharding, and adds a reshard node wherever a consumer needs another.
void Place(Graph& graph, const Mesh& mesh);

// Where the Target's results vary, asks for the same bits from the products that several ranks compute, or in
// a deterministic job from all. For a placed graph. In repeatable.cc.
void MarkRepeatable(Graph& graph, const CompileOptions& options);
// After that, and for such a Target, lets attention's kernels draw dropout in their own way where that is
// safe. In local_draws.cc.
void AllowLocalDraws(Graph& graph, const CompileOptions& options);

// Leaves this rank's stage, in the order of its schedule, with its shapes, and with collectives and slices
// for reshards. Returns the whole shape that each value is a part of.
std::vector<Shape> Partition(Graph& graph, const Mesh& mesh, int rank,
                             GradientTraffic traffic = GradientTraffic::kF32,
                             Precision precision = Precision::kF32);

}  // namespace sluice
