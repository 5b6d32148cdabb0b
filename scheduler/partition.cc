#include <algorithm>
#include <numeric>

#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "scheduler/passes.h"

namespace sluice {
namespace {

// 16-bit floats are summed in f32, so that the sum adds one rounding however many ranks there are.
ValueId AllReduce(Graph& graph, ValueId value, const std::vector<int64_t>& group) {
  const DType dtype = graph.type(value).dtype;
  const ValueId wide = SizeOf(dtype) == 2 ? ops::Convert(graph, value, DType::kF32) : value;
  return ops::Convert(
      graph,
      graph.Add(ops::kAllReduce, {wide},
                {{"mesh_axis", int64_t{kDataAxis}}, {"parts", std::ssize(group)}, {"index", 0}}),
      dtype);
}

// Any change of sharding is: put this rank's box into zeros, sum over the ranks, and cut the new box out.
// The steps that would change nothing are left out, so Partial to Broadcast is one all-reduce.
ValueId LowerReshard(Graph& graph, const Mesh& mesh, int rank, ValueId value, const Shape& whole,
                     const Sharding& from, const Sharding& to) {
  if (from == to) return value;
  const auto splits = [](const Sharding& sharding) {
    return std::ranges::any_of(sharding, [](Placement placement) { return placement.split(); });
  };
  if (splits(from)) value = ops::Pad(graph, value, mesh.BoxOf(whole, from, rank).starts, whole);
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (!from[axis].broadcast() && !to[axis].partial())
      value = AllReduce(graph, value, mesh.Group(rank, axis));
  }
  const Box box = mesh.BoxOf(whole, to, rank);
  return splits(to) ? ops::Slice(graph, value, box.starts, box.shape) : value;
}

}  // namespace

void Partition(Graph& graph, const Mesh& mesh, int rank) {
  const size_t count = graph.value_count();
  std::vector<ValueInfo> whole;
  std::vector<Box> boxes;
  for (ValueId value = 0; value < static_cast<ValueId>(count); ++value) {
    ValueInfo& info = graph.info(value);
    whole.push_back(info);
    info.type.shape = boxes.emplace_back(mesh.BoxOf(info.type.shape, info.sharding, rank)).shape;
  }
  const auto boxes_of = [&](const ValueIds& values) {
    std::vector<Box> result;
    for (const ValueId value : values) result.push_back(boxes[value]);
    return result;
  };

  ValueIds local(count);
  std::iota(local.begin(), local.end(), 0);
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (node.op->kind == OpKind::kReshard) {
      const ValueInfo& from = whole[node.inputs[0]];
      graph.origin = node.origin;
      local[node.outputs[0]] = LowerReshard(graph, mesh, rank, local[node.inputs[0]], from.type.shape,
                                            from.sharding, whole[node.outputs[0]].sharding);
      continue;
    }
    if (node.attrs.Has("shape")) node.attrs.Set("shape", boxes[node.outputs[0]].shape);
    if (node.op->localize != nullptr)
      node.op->localize(node.attrs, boxes_of(node.inputs), boxes_of(node.outputs));
    for (ValueId& input : node.inputs) input = local[input];
    graph.nodes.push_back(std::move(node));
  }
  for (ValueId* result : graph.Results()) *result = local[*result];
}

}  // namespace sluice
