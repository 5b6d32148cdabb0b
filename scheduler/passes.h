// The passes over a graph, in the order in which they run. Each is in the file of its name, and reports a
// user's error through Graph::Fail.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "core/graph.h"
#include "scheduler/options.h"

namespace sluice {

// Checks what every pass must leave true: single assignment, order, shape rules and rates.
absl::Status Verify(const Graph& graph);

// ---- On the global graph

// Removes plain copies, repeated computations and dead code.
void Simplify(Graph& graph);
void RemoveDeadCode(Graph& graph);

// Replaces what a model spells out with a form that is cheaper to run or to differentiate. In patterns.cc.
void RecognizePatterns(Graph& graph);

// Each of these three decides for the variables that `homes` lacks, and works with what it says of the
// others.

// Gives the forward nodes and the model's variables their pipeline stages. In stages.cc.
void AssignStages(Graph& graph, const CompileOptions& options, const VariableHomes& homes);
// Splits weights over the tensor axis, and pins what follows from that. In tensor_search.cc.
void SearchTensorAxis(Graph& graph, const CompileOptions& options, const VariableHomes& homes);
// Splits parameters over the data axis, as pinned or for Shard::kParameters, and gathers them for use. In
// zero.cc.
void ShardParameters(Graph& graph, const Strategy& strategy, const VariableHomes& homes);

// Makes autodiff use the gradients that users gave their ops, and afterwards removes the marks round those
// ops. In given_gradients.cc.
void LinkGivenGradients(Graph& graph);
void UnmarkOps(Graph& graph);

struct ParameterGradient {
  size_t variable = 0;  // An index into Graph::variables.
  ValueId gradient = kNoValue;
};
// Adds the backward pass, and returns the gradient of each parameter that is not frozen and that the
// loss depends on.
std::vector<ParameterGradient> Autodiff(Graph& graph, const Training& training, Precision precision);

// Pins each gradient to the part that a data rank updates. In zero.cc.
void ShardGradients(Graph& graph, const Strategy& strategy, std::vector<ParameterGradient>& gradients);

// Adds the step count, the learning rate, clipping, and one update node for each parameter.
void AddOptimizer(Graph& graph, const Training& training, Precision precision,
                  const std::vector<ParameterGradient>& gradients);

// Gives the update role to the nodes that only variables wait for, such as running statistics.
void MarkUpdates(Graph& graph);

// Moves nodes whose inputs no step changes to Rate::kOnce, unless that would store much more.
void Fold(Graph& graph);

// Multiplies the constant weights of a convolution or matrix product by the per-channel scale that follows
// it, as in batch norm's evaluation, and leaves only the shift. In fold_scales.cc.
void FoldScales(Graph& graph);

// Gives the remaining nodes a stage, and adds a transfer wherever a value is read on another. In
// transfers.cc.
void InsertTransfers(Graph& graph, int stages);

// Makes the backward pass gather weights again and, with `activations`, compute most of those again.
void Recompute(Graph& graph, bool activations);

// Gives each value a Sharding, and adds a reshard node wherever a consumer needs another.
void Place(Graph& graph, const Mesh& mesh);

// ---- On one rank's graph

// Leaves this rank's stage, in the order of its schedule, with its shapes, and with collectives and slices
// for reshards. Returns the whole shape that each value is a part of.
std::vector<Shape> Partition(Graph& graph, const Mesh& mesh, int rank,
                             GradientTraffic traffic = GradientTraffic::kF32);

// Gives each value the layout that its kernels need, converting where they disagree. `whole_shapes` has each
// value's shape before partitioning, if there was any: ranks choose by those, so that all sum their tensors
// in one layout.
void AssignLayouts(Graph& graph, const Target& target, VariableLayouts& variable_layouts,
                   const std::vector<Shape>& whole_shapes = {});
std::vector<Shape> ShapesOf(const Graph& graph);

// Makes convolutions and matrix products add their bias and residual and apply their ReLU. In epilogues.cc.
void AbsorbEpilogues(Graph& graph, const Target& target);

// Gives kernels their constant weights in the form that the Target asks for. In pack.cc.
void PackWeights(Graph& graph, const Target& target);

// Merges batch norm with its neighbours, and elementwise nodes with each other.
void Fuse(Graph& graph);

// Merges the gathers of weights into groups, and starts each while the one before is in use.
void Prefetch(Graph& graph);

// Adds a copy wherever a collective, an output or a variable's next value cannot use a value's own buffer.
void InsertCopies(Graph& graph);

// Runs once-nodes first, and each update as soon as it can, so that its gradient is freed.
void Order(Graph& graph);

// Merges the collectives that only updates wait for, and holds those updates back while the next bucket
// is computed.
void Bucket(Graph& graph);
// Makes one collective do the work of another, of the same op and mesh axis, too.
void MergeCollectives(Node& into, const Node& other);

// Where the Target asks for it, lets the updates, casts and norms of many weights share a launch. In
// groups.cc.
void GroupElementwise(Graph& graph, const Target& target);

}  // namespace sluice
