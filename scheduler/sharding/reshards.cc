#include "scheduler/sharding/reshards.h"

#include "core/ops/build.h"
#include "core/ops/collectives.h"

namespace sluice {
namespace {

// With a split's groups as an axis of their own, each rank's part is one range of the axis after that.
int64_t FactoredDim(Placement cut) { return cut.dim + (cut.groups > 1 ? 1 : 0); }

ops::CollectiveAttrs WithCut(ops::CollectiveAttrs attrs, Placement cut, int64_t size) {
  attrs.axes = {FactoredDim(cut)};
  attrs.blocks = {size / (cut.groups * cut.unit)};
  attrs.units = {cut.unit};
  return attrs;
}

// 16-bit floats are summed in f32, so that the sum adds one rounding however many ranks there are. Narrow
// integers wrap alike when summed as wider ones.
DType SummedType(DType dtype) {
  if (SizeOf(dtype) >= 4) return dtype;
  return IsFloat(dtype) ? DType::kF32 : DType::kI64;
}

}  // namespace

// All values that have been added since the last call are parts of a tensor of this shape.
ValueId Resharder::Noted(ValueId value, const Shape& whole) {
  local_.whole_shapes.resize(graph_.value_count(), whole);
  return value;
}

ValueId Resharder::Factored(ValueId value, Placement cut) {
  return Noted(ops::Reshape(graph_, value, FactoredShape(graph_.shape(value), cut)),
               FactoredShape(whole_.shape, cut));
}

ValueId Resharder::Merged(ValueId value, Placement cut) {
  Noted(value, FactoredShape(whole_.shape, cut));
  if (cut.groups == 1) return value;
  Shape shape = graph_.shape(value);
  shape[cut.dim + 1] *= cut.groups;
  shape.erase(shape.begin() + cut.dim);
  return Noted(ops::Reshape(graph_, value, shape), whole_.shape);
}

ops::RankGroup Resharder::GroupOn(size_t axis) const {
  return {axis, mesh_.size(axis), mesh_.Coordinate(rank_, axis)};
}

ops::CollectiveAttrs Resharder::SizedAttrs(const Sharding& sharding, size_t axis, DType dtype) const {
  const int64_t elements = ElementCount(mesh_.BoxOf(whole_.shape, sharding, 0).shape);
  return {GroupOn(axis), elements * SizeOf(dtype)};
}

ValueId Resharder::Slice(ValueId value, Placement cut, size_t axis, int coordinate) {
  value = Factored(value, cut);
  Shape shape = graph_.shape(value);
  Shape starts(shape.size(), 0);
  const int64_t dim = FactoredDim(cut);
  const Range share = ShareOf(shape[dim] / cut.unit, mesh_.size(axis), coordinate);
  starts[dim] = share.begin * cut.unit;
  shape[dim] = share.size * cut.unit;
  return Merged(ops::Slice(graph_, value, starts, shape), cut);
}

ValueId Resharder::Join(ValueIds parts, Placement cut) {
  for (ValueId& part : parts) part = Factored(part, cut);
  return Merged(ops::Concat(graph_, parts, FactoredDim(cut)), cut);
}

ValueId Resharder::Add(ValueId a, ValueId b) {
  return Noted(ops::Map(graph_, ScalarOp::kAdd, {a, b}), whole_.shape);
}

ValueId Resharder::Sum(ValueId value, const Sharding& from, Placement to, size_t axis, DType sent) {
  value = Noted(ops::Convert(graph_, value, sent), whole_.shape);
  if (to.split()) {
    const Attrs attrs = WithCut(SizedAttrs(from, axis, sent), to, graph_.shape(value)[to.dim]);
    value = Merged(graph_.Add(ops::kReduceScatter, {Factored(value, to)}, attrs), to);
  } else {
    value = graph_.Add(ops::kAllReduce, {value}, SizedAttrs(from, axis, sent));
  }
  return Noted(ops::Convert(graph_, value, whole_.dtype), whole_.shape);
}

ValueId Resharder::Gather(ValueId value, Placement from, const Sharding& to, size_t axis) {
  const Attrs attrs =
      WithCut(SizedAttrs(to, axis, whole_.dtype), from, mesh_.BoxOf(whole_.shape, to, rank_).shape[from.dim]);
  return Merged(graph_.Add(ops::kAllGather, {Factored(value, from)}, attrs), from);
}

ValueId Resharder::AllToAll(ValueId value, Placement from, const Sharding& to, size_t axis) {
  const int own = mesh_.Coordinate(rank_, axis);
  Shape piece = mesh_.BoxOf(whole_.shape, to, rank_).shape;
  const int64_t step = from.groups * from.unit;
  const int64_t blocks = piece[from.dim] / step;
  ValueIds sent;
  Shape peers;
  Shape shapes;
  for (int peer = 0; peer < mesh_.size(axis); ++peer) {
    if (peer == own) continue;
    sent.push_back(Slice(value, to[axis], axis, peer));
    peers.push_back(peer);
    piece[from.dim] = ShareOf(blocks, mesh_.size(axis), peer).size * step;
    shapes.insert(shapes.end(), piece.begin(), piece.end());
  }
  const ValueId kept = Slice(value, to[axis], axis, own);
  ValueIds parts =
      graph_.Add(ops::kExchange, sent, ops::ExchangeAttrs{GroupOn(axis), whole_.dtype, peers, peers, shapes},
                 peers.size());
  parts.insert(parts.begin() + own, Noted(kept, whole_.shape));
  return Join(std::move(parts), from);
}

ValueId Resharder::Change(ValueId value, const Sharding& from, const Sharding& to, size_t axis) {
  if (from[axis].broadcast()) return Slice(value, to[axis], axis, mesh_.Coordinate(rank_, axis));
  if (from[axis].partial()) return Sum(value, from, to[axis], axis, SummedType(whole_.dtype));
  return to[axis].broadcast() ? Gather(value, from[axis], to, axis) : AllToAll(value, from[axis], to, axis);
}

void Resharder::Send(ValueId value, const Shape& stages) {
  graph_.Add(ops::kExchange, ValueIds(stages.size(), value),
             ops::ExchangeAttrs{GroupOn(kStageAxis), whole_.dtype, stages, {}, {}}, 0);
}

ValueId Resharder::Receive(const Sharding& sharding, int stage) {
  const Shape shape = mesh_.BoxOf(whole_.shape, sharding, rank_).shape;
  return Noted(graph_.Add(ops::kExchange, {},
                          ops::ExchangeAttrs{GroupOn(kStageAxis), whole_.dtype, {}, {stage}, shape}),
               whole_.shape);
}

}  // namespace sluice
