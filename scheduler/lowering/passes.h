// Passes over a rank's graph that prepare it for becoming a plan.
#pragma once

#include <vector>

#include "core/backend/target.h"
#include "core/graph/graph.h"
#include "scheduler/options.h"

namespace sluice {

// Gives each value the layout that its kernels need, converting where they disagree. `whole_shapes` has each
// value's shape before partitioning, if there was any: ranks choose by those, so that all sum their tensors
// in one layout. With `same_bits`, so do jobs that differ only in how they shard.
void AssignLayouts(Graph& graph, const Target& target, VariableLayouts& variable_layouts,
                   const std::vector<Shape>& whole_shapes = {}, bool same_bits = false);

// Gives kernels their weights in the form that the Target asks for, if they are constant or, as a recurrent
// layer's, read many times in a step. In pack.cc.
void PackWeights(Graph& graph, const Target& target);

// Merges the gathers of weights into groups, and starts each while the one before is in use.
void Prefetch(Graph& graph);

// Adds a copy wherever a collective, an output or a variable's next value cannot use a value's own buffer.
void InsertCopies(Graph& graph);

// Runs once-nodes first, and each update as soon as it can, so that its gradient is freed. Puts
// products beside the collectives within a layer's backward pass.
void Order(Graph& graph);

// Merges the collectives that only updates wait for, and holds those updates back while the next bucket
// is computed.
void Bucket(Graph& graph);
// Makes one collective do the work of another, of the same op and mesh axis, too.
void MergeCollectives(Node& into, const Node& other);

// Joins products, norms, sums and elementwise nodes over the same large tensors into chains, where the Target
// has a kernel for them. In chains.cc.
void FormChains(Graph& graph, const Target& target);

// Where the Target asks for it, lets the updates, casts and norms of many weights share a launch. In
// groups.cc.
void GroupElementwise(Graph& graph, const Target& target);

}  // namespace sluice
