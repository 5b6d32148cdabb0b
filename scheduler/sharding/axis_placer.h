// Placement along one mesh axis, by spreading forward what the inputs, the variables and the pins have.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/graph/graph.h"

namespace sluice {

// At each node it takes the signature that carries on a split or a partial sum with the least traffic. Data
// parallelism, gradient accumulation and the backward pass of tensor parallelism are all consequences of
// that.
class AxisPlacer {
 public:
  // `earlier` has the choices for other axes, which those for this one must agree with. With fixed shares,
  // the micro-batches and the data ranks both follow `shares`, which has placed them as one axis.
  AxisPlacer(const Graph& graph, const Mesh& mesh, size_t axis, std::vector<const AxisPlacer*> earlier = {},
             const AxisPlacer* shares = nullptr);

  Placement placement(ValueId value) const { return placements_[value].value_or(Placement()); }
  const Signature& chosen(size_t node) const { return chosen_[node]; }

 private:
  bool Agrees(size_t node, const Signature& signature) const;
  bool FollowsShares(size_t index) const;
  std::vector<Signature> SignaturesOf(size_t index, const KernelSpec& spec) const;
  double TrafficOf(const Node& node, const Signature& signature) const;
  Signature Cheapest(size_t index) const;
  void Record(size_t index, Signature signature);
  void SplitSources();
  void MakeInShares(size_t index, Placement wanted);

  const Graph& graph_;
  Mesh mesh_;
  size_t axis_;
  int parts_;
  int64_t ranks_;  // That may come to share a dimension which this axis splits.
  std::vector<const AxisPlacer*> earlier_;
  const AxisPlacer* shares_;
  // Unset for the optimizer's new state, which takes what its first reader wants.
  std::vector<std::optional<Placement>> placements_;
  std::vector<Signature> chosen_;
};

// For each node of a forward graph, the signatures that the search may choose among on the tensor axis. In
// tensor_options.cc.
std::vector<std::vector<Signature>> TensorOptions(const Graph& graph, const Mesh& mesh, bool training);

// Whether a tensor of this shape can have both placements, which are on different axes.
bool MayCombine(const Mesh& mesh, const Shape& shape, size_t axis, Placement placement, size_t other_axis,
                Placement other);

inline bool SplitOneDimension(Placement a, Placement b) { return a.split() && b.split() && a.dim == b.dim; }

// Every op can run whole on every rank.
Signature AllBroadcast(const Node& node);
bool IsAllBroadcast(const std::vector<Placement>& placements);

}  // namespace sluice
