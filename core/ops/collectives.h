// The ops that move tensors between ranks. They have no kernels.
#pragma once

#include <cstddef>
#include <optional>

#include "core/graph/graph.h"

namespace sluice::ops {

// ---- In the global graph. Each is (x) -> x.

// On one mesh axis, the placement that a value must have, and that its gradient must.
struct Pinning {
  size_t mesh_axis = 0;
  Placement value;
  std::optional<Placement> gradient;
};
extern const OpDef kPin;
ValueId Pin(Graph& graph, ValueId x, const Pinning& pinning);
std::optional<Pinning> PinningOf(const Node& node);

struct StageAttrs {
  int stage = 0;
};
// Asks that x be made on the pipeline stage `stage`.
extern const OpDef kOnStage;

struct ReshardAttrs {
  size_t mesh_axis = 0;
};
// Its output differs from x in its placement on the axis `mesh_axis`.
extern const OpDef kReshard;

struct TransferAttrs {
  int from = 0;
};
// Brings x from the stage `from` to the node's own, or to all the others if that is kEveryStage.
extern const OpDef kTransfer;

// ---- In a rank's graph. Each works among the ranks that differ on the axis `mesh_axis` alone, of which
// there are `parts`, and this one is number `index`.

struct RankGroup {
  size_t mesh_axis = 0;
  int64_t parts = 0;
  int64_t index = 0;
};

// Of the next three. One node may serve several tensors.
struct CollectiveAttrs {
  RankGroup group;
  int64_t bytes = 0;  // On the first rank, so that all ranks fill their buckets alike.
  Shape axes;
  Shape blocks;
  Shape units;
  bool weights = false;  // It gathers parameters for one use.
};

// (xs...) -> each summed over the ranks, and written over its input. One element type, any layouts.
extern const OpDef kAllReduce;

// Tensor i of these two is cut along its axis `axes`[i], which is outermost in memory. Whole, that axis has
// `blocks`[i] times `units`[i] entries, and each rank's part is its ShareOf the blocks, which may be none.
extern const OpDef kAllGather;      // (parts...) -> wholes. Any element types.
extern const OpDef kReduceScatter;  // (wholes...) -> this rank's parts of their sums. One element type.

struct ExchangeAttrs {
  RankGroup group;
  DType dtype = DType::kF32;
  Shape to;
  Shape from;
  Shape shapes;
};
// Sends input i to the rank at coordinate `to`[i], and receives output j from that at `from`[j], all at once.
// Either list may be empty, and names a rank at most once. All are row-major and of the type `dtype`;
// `shapes` lists the outputs' sizes, one output after another.
extern const OpDef kExchange;

}  // namespace sluice::ops
