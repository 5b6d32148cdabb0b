// Turns a change of placement or of stage into one rank's slices and collectives.
#pragma once

#include <cstddef>
#include <vector>

#include "core/graph/graph.h"
#include "core/ops/collectives.h"

namespace sluice {

// A rank's graph while it is made.
struct RankGraph {
  Graph graph;
  // For each value, the shape of the tensor that it is a part of. Layouts are chosen by those, so that ranks
  // with unequal shares agree on them.
  std::vector<Shape> whole_shapes;
};

// Adds nodes to a rank's graph for one tensor. `rank` counts the micro-batches as an axis, as `mesh` does.
class Resharder {
 public:
  Resharder(RankGraph& local, const Mesh& mesh, int rank, const TensorType& whole)
      : local_(local), graph_(local.graph), mesh_(mesh), rank_(rank), whole_(whole) {}

  // The shardings differ on `axis` alone, which is that of the micro-batches only for a slice.
  ValueId Change(ValueId value, const Sharding& from, const Sharding& to, size_t axis);
  // The change from Partial, with the terms and their sums in the type `sent`.
  ValueId Sum(ValueId value, const Sharding& from, Placement to, size_t axis, DType sent);
  // The micro-batches' parts, one after another.
  ValueId Join(ValueIds parts, const Sharding& sharding, size_t axis);
  ValueId Add(ValueId a, ValueId b);
  // On the first data rank the sum of both, and on the others the second.
  ValueId AddOnFirstRank(ValueId so_far, ValueId term);

  void Send(ValueId value, const Shape& stages);
  ValueId Receive(const Sharding& sharding, int stage);

 private:
  struct Cut;

  Cut CutOn(const Sharding& sharding, size_t axis) const;
  ValueId Noted(ValueId value, const Shape& whole);
  ValueId Factored(ValueId value, const Cut& cut);
  ValueId Merged(ValueId value, const Cut& cut);
  ValueId Slice(ValueId value, const Sharding& to, size_t axis, int coordinate);
  ValueId Gather(ValueId value, const Sharding& from, const Sharding& to, size_t axis);
  ValueId AllToAll(ValueId value, const Sharding& from, const Sharding& to, size_t axis);
  ops::RankGroup GroupOn(size_t axis) const;
  ops::CollectiveAttrs SizedAttrs(const Sharding& sharding, size_t axis, DType dtype) const;

  RankGraph& local_;
  Graph& graph_;
  const Mesh& mesh_;
  int rank_;
  const TensorType& whole_;
};

}  // namespace sluice
