#include "scheduler/sharding/reshards.h"

#include "core/ops/build.h"
#include "core/ops/collectives.h"

namespace sluice {
namespace {

// 16-bit floats are summed in f32, so that the sum adds one rounding however many ranks there are. Narrow
// integers wrap alike when summed as wider ones.
DType SummedType(DType dtype) {
  if (SizeOf(dtype) >= 4) return dtype;
  return IsFloat(dtype) ? DType::kF32 : DType::kI64;
}

}  // namespace

// A split, with its groups as an axis of their own, so that each rank's part is one range of the axis after
// that.
struct Resharder::Cut {
  Placement whole;
  int64_t groups = 1;  // That this rank has.

  int64_t dim() const { return whole.dim + (whole.groups > 1 ? 1 : 0); }
  int64_t BlocksIn(int64_t size) const { return groups == 0 ? 0 : size / (groups * whole.unit); }
  ops::CollectiveAttrs With(ops::CollectiveAttrs attrs, int64_t size) const {
    attrs.axes = {dim()};
    attrs.blocks = {BlocksIn(size)};
    attrs.units = {whole.unit};
    return attrs;
  }
};

Resharder::Cut Resharder::CutOn(const Sharding& sharding, size_t axis) const {
  return {sharding[axis], mesh_.LocalGroups(whole_.shape, sharding, axis, rank_)};
}

// All values that have been added since the last call are parts of a tensor of this shape.
ValueId Resharder::Noted(ValueId value, const Shape& whole) {
  local_.whole_shapes.resize(graph_.value_count(), whole);
  return value;
}

ValueId Resharder::Factored(ValueId value, const Cut& cut) {
  Shape shape = graph_.shape(value);
  if (cut.whole.groups > 1) {
    shape[cut.whole.dim] = cut.BlocksIn(shape[cut.whole.dim]) * cut.whole.unit;
    shape.insert(shape.begin() + cut.whole.dim, cut.groups);
  }
  return Noted(ops::Reshape(graph_, value, shape), FactoredShape(whole_.shape, cut.whole));
}

ValueId Resharder::Merged(ValueId value, const Cut& cut) {
  Noted(value, FactoredShape(whole_.shape, cut.whole));
  if (cut.whole.groups == 1) return value;
  Shape shape = graph_.shape(value);
  shape[cut.dim()] *= cut.groups;
  shape.erase(shape.begin() + cut.whole.dim);
  return Noted(ops::Reshape(graph_, value, shape), whole_.shape);
}

ops::RankGroup Resharder::GroupOn(size_t axis) const {
  return {axis, mesh_.size(axis), mesh_.Coordinate(rank_, axis)};
}

ops::CollectiveAttrs Resharder::SizedAttrs(const Sharding& sharding, size_t axis, DType dtype) const {
  const int64_t elements = ElementCount(mesh_.BoxOf(whole_.shape, sharding, 0).shape);
  return {GroupOn(axis), elements * SizeOf(dtype)};
}

ValueId Resharder::Slice(ValueId value, const Sharding& to, size_t axis, int coordinate) {
  const Cut cut = CutOn(to, axis);
  const int64_t unit = cut.whole.unit;
  value = Factored(value, cut);
  Shape shape = graph_.shape(value);
  Shape starts(shape.size(), 0);
  const Range share = mesh_.ShareOn(axis, shape[cut.dim()] / unit, coordinate);
  starts[cut.dim()] = share.begin * unit;
  shape[cut.dim()] = share.size * unit;
  return Merged(ops::Slice(graph_, value, starts, shape), cut);
}

ValueId Resharder::Join(ValueIds parts, const Sharding& sharding, size_t axis) {
  const Cut cut = CutOn(sharding, axis);
  for (ValueId& part : parts) part = Factored(part, cut);
  return Merged(ops::Concat(graph_, parts, cut.dim()), cut);
}

// Adding -0 changes no bit. The conditions are tensors, so that every rank waits for the sum so far, and no
// kernel merges the addition with a product before it.
ValueId Resharder::AddOnFirstRank(ValueId so_far, ValueId term) {
  const auto flag = [&](bool value) {
    return Noted(graph_.AddConstant(Tensor::Of<uint8_t>({}, {value}).Cast(DType::kBool)), {});
  };
  const ValueId first = flag(mesh_.Coordinate(rank_, kDataAxis) == 0);
  const ValueId always = flag(true);
  const auto formula = [](const ops::Scalars& x) {
    return Select(x[0], x[1], x[1].Like(-0.0)) + Select(x[2], x[3], x[3].Like(-0.0));
  };
  return Noted(ops::Map(graph_, {first, so_far, always, term}, formula), whole_.shape);
}

ValueId Resharder::Add(ValueId a, ValueId b) {
  return Noted(ops::Map(graph_, ScalarOp::kAdd, {a, b}), whole_.shape);
}

ValueId Resharder::Sum(ValueId value, const Sharding& from, Placement to, size_t axis, DType sent) {
  value = Noted(ops::Convert(graph_, value, sent), whole_.shape);
  if (to.split()) {
    Sharding after = from;
    after[axis] = to;
    const Cut cut = CutOn(after, axis);
    const Attrs attrs = cut.With(SizedAttrs(from, axis, sent), graph_.shape(value)[to.dim]);
    value = Merged(graph_.Add(ops::kReduceScatter, {Factored(value, cut)}, attrs), cut);
  } else {
    value = graph_.Add(ops::kAllReduce, {value}, SizedAttrs(from, axis, sent));
  }
  return Noted(ops::Convert(graph_, value, whole_.dtype), whole_.shape);
}

ValueId Resharder::Gather(ValueId value, const Sharding& from, const Sharding& to, size_t axis) {
  const Cut cut = CutOn(from, axis);
  const Attrs attrs =
      cut.With(SizedAttrs(to, axis, whole_.dtype), mesh_.BoxOf(whole_.shape, to, rank_).shape[cut.whole.dim]);
  return Merged(graph_.Add(ops::kAllGather, {Factored(value, cut)}, attrs), cut);
}

ValueId Resharder::AllToAll(ValueId value, const Sharding& from, const Sharding& to, size_t axis) {
  const int own = mesh_.Coordinate(rank_, axis);
  const int64_t dim = from[axis].dim;
  Shape piece = mesh_.BoxOf(whole_.shape, to, rank_).shape;
  ValueIds sent;
  Shape peers;
  Shape shapes;
  for (int peer = 0; peer < mesh_.size(axis); ++peer) {
    if (peer == own) continue;
    sent.push_back(Slice(value, to, axis, peer));
    peers.push_back(peer);
    piece[dim] = mesh_.BoxOf(whole_.shape, from, mesh_.Neighbour(rank_, axis, peer)).shape[dim];
    shapes.insert(shapes.end(), piece.begin(), piece.end());
  }
  const ValueId kept = Slice(value, to, axis, own);
  ValueIds parts =
      graph_.Add(ops::kExchange, sent, ops::ExchangeAttrs{GroupOn(axis), whole_.dtype, peers, peers, shapes},
                 peers.size());
  parts.insert(parts.begin() + own, Noted(kept, whole_.shape));
  return Join(std::move(parts), from, axis);
}

ValueId Resharder::Change(ValueId value, const Sharding& from, const Sharding& to, size_t axis) {
  if (from[axis].broadcast()) return Slice(value, to, axis, mesh_.Coordinate(rank_, axis));
  if (from[axis].partial()) return Sum(value, from, to[axis], axis, SummedType(whole_.dtype));
  return to[axis].broadcast() ? Gather(value, from, to, axis) : AllToAll(value, from, to, axis);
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
