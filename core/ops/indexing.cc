#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// `values` with the one at `axis` replaced by a list.
Shape Spliced(Shape values, int64_t axis, const Shape& replacement) {
  values.insert(values.erase(values.begin() + axis), replacement.begin(), replacement.end());
  return values;
}

// What an axis of x, other than the indexed one, is called in gather(x, indices).
int64_t GatheredAxis(int64_t dim, int64_t axis, const TensorType& indices) {
  return dim < axis ? dim : dim + indices.rank() - 1;
}

// The indices' axes take the indexed one's place in memory too, so kernels see three axes whatever the
// layout.
Layout GatheredLayout(const TensorType& x, int64_t axis, const TensorType& indices) {
  std::vector<int64_t> order;
  for (const int64_t dim : x.layout.Order(x.shape.size())) {
    if (dim != axis) order.push_back(GatheredAxis(dim, axis, indices));
    for (int64_t i = 0; dim == axis && i < indices.rank(); ++i) order.push_back(axis + i);
  }
  return Layout(order);
}

absl::Status CheckSummable(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  if (x.dtype == DType::kF32 || x.dtype == DType::kI64) return absl::OkStatus();
  return Invalid(spec.op->name, " input is ", ToString(x), ", but must be f32 or i64");
}

absl::Status CheckAxis(const KernelSpec& spec) {
  const int64_t axis = spec.attrs.As<Along>().axis;
  if (axis >= 0 && axis < spec.inputs[0].rank()) return absl::OkStatus();
  return Invalid(spec.op->name, " input ", ToString(spec.inputs[0].shape), " has no axis ", axis);
}

ValueId Widen(Graph& graph, ValueId x) {
  return Convert(graph, x, IsFloat(graph.type(x).dtype) ? DType::kF32 : DType::kI64);
}

// Floats and bools stay as they are, for the shape rule to refuse.
ValueId WidenIndices(Graph& graph, ValueId indices) {
  const DType dtype = graph.type(indices).dtype;
  return dtype == DType::kI32 || dtype == DType::kU8 ? Widen(graph, indices) : indices;
}

// A rank that holds only some of the indexed axis needs to know which.
void KeepPlaces(Attrs& attrs, const Box& indexed) {
  GatherAttrs& own = attrs.As<GatherAttrs>();
  const int64_t axis = own.along.axis;
  if (indexed.shape[axis] == indexed.whole[axis]) return;
  if (!own.places) own.places = indexed.whole[axis];
  own.start += indexed.starts[axis];
}

// ---- Gather

absl::StatusOr<Types> InferGather(const KernelSpec& spec) {
  RETURN_IF_ERROR(CheckAxis(spec));
  const TensorType& x = spec.inputs[0];
  const TensorType& indices = spec.inputs[1];
  if (indices.dtype != DType::kI64)
    return Invalid(spec.op->name, " indices are ", ToString(indices), ", but must be integers");
  return Types{{x.dtype, Spliced(x.shape, spec.attrs.As<Along>().axis, indices.shape)}};
}

ValueIds GatherGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const TensorType x = graph.type(node.inputs[0]);
  const ScatterAttrs attrs{node.attrs.As<GatherAttrs>(), Combine::kAdd, x.shape};
  const ValueId dx = graph.Add(kScatter, {node.inputs[1], Widen(graph, request.output_grads[0])}, attrs);
  return {Convert(graph, dx, x.dtype), kNoValue};
}

Signatures GatherShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const int64_t axis = spec.attrs.As<Along>().axis;
  const TensorType& indices = spec.inputs[1];
  Signatures signatures{{{kPartial, kBroadcast}, {kPartial}}};
  for (int64_t dim = 0; dim < spec.inputs[0].rank(); ++dim) {
    if (dim == axis) continue;
    signatures.push_back(
        {{Placement::Split(dim), kBroadcast}, {Placement::Split(GatheredAxis(dim, axis, indices))}});
  }
  for (int64_t dim = 0; dim < indices.rank(); ++dim)
    signatures.push_back({{kBroadcast, Placement::Split(dim)}, {Placement::Split(axis + dim)}});
  if (IsFloat(spec.inputs[0].dtype)) signatures.push_back({{Placement::Split(axis), kBroadcast}, {kPartial}});
  return signatures;
}

void LocalizeGather(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  KeepPlaces(attrs, inputs[0]);
}

void GatherLayouts(KernelSpec& spec, const Target& /*target*/) {
  spec.inputs[1].layout = Layout();
  spec.outputs[0].layout = GatheredLayout(spec.inputs[0], spec.attrs.As<Along>().axis, spec.inputs[1]);
}

// ---- LastEqual

ValueId Positions(Graph& graph, const Shape& shape) {
  return Reshape(graph, Iota(graph, {ElementCount(shape)}, 0), shape);
}

// Through a table of all places. It counts from 1, since what is out of range reads as 0.
ValueId LastEqualByTable(Graph& graph, ValueId indices, int64_t places) {
  const Shape listed = graph.shape(indices);
  const ValueId turns = Map(graph, {Positions(graph, listed)}, [](const Scalars& x) { return x[0] + 1; });
  const ValueId table =
      Scatter(graph, Fill(graph, {places}, DType::kI64, 0), indices, turns, 0, Combine::kAssign);
  return Map(graph, {Gather(graph, table, indices, 0)}, [&](const Scalars& x) {
    return Select(x[0] == 0, x[0].Like(static_cast<double>(ElementCount(listed))), x[0] - 1);
  });
}

// ---- Scatter. As gather's gradient it has no x, and adds into zeros of "shape".

bool HasBase(const KernelSpec& spec) { return spec.inputs.size() == 3; }
Combine CombineOf(const Attrs& attrs) { return attrs.As<ScatterAttrs>().combine; }

absl::StatusOr<Types> InferScatter(const KernelSpec& spec) {
  const TensorType& updates = spec.inputs.back();
  if (!HasBase(spec)) return Types{{updates.dtype, *spec.attrs.shape()}};
  ASSIGN_OR_RETURN(const Types slices, InferGather(spec));
  const TensorType& x = spec.inputs[0];
  if (updates.dtype != x.dtype || updates.shape != slices[0].shape) {
    return Invalid("scatter updates are ", ToString(updates), ", but indices ",
                   ToString(spec.inputs[1].shape), " along axis ", spec.attrs.As<Along>().axis, " of ",
                   ToString(x), " need ", ToString(slices[0]));
  }
  RETURN_IF_ERROR(CheckSummable(spec));
  return Types{{x.dtype, x.shape}};
}

// The gradients of x and the updates, for each way to combine them.
class ScatterGradients {
 public:
  ScatterGradients(Graph& graph, const Node& node, ValueId dy)
      : graph_(graph),
        x_(node.inputs[0]),
        indices_(node.inputs.end()[-2]),
        updates_(node.inputs.back()),
        y_(node.outputs[0]),
        dy_(dy),
        axis_(node.attrs.As<Along>().axis) {}

  std::pair<ValueId, ValueId> For(Combine combine) {
    if (combine == Combine::kAdd) return {dy_, Take(dy_)};
    if (combine == Combine::kAssign) return OfAssignment();
    return combine == Combine::kMul ? OfProduct() : OfExtremum();
  }

 private:
  ValueId Take(ValueId whole) { return Gather(graph_, whole, indices_, axis_); }
  ValueId Put(ValueId whole, ValueId slices, Combine combine) {
    return Scatter(graph_, whole, indices_, slices, axis_, combine);
  }
  ValueId Zeros(ValueId like) { return Fill(graph_, graph_.shape(like), DType::kF32, 0); }
  ValueId Equal(ValueId a, ValueId b) {
    return Map(graph_, {a, b}, [](const Scalars& in) { return Cast(in[0] == in[1], DType::kF32); });
  }

  // Of the updates that name one slice, only the last counts.
  std::pair<ValueId, ValueId> OfAssignment() {
    const Shape whole = graph_.shape(y_);
    const Shape listed = graph_.shape(indices_);
    const Shape across = Spliced(Shape(whole.size(), 1), axis_, listed);
    const ValueId last = LastEqualByTable(graph_, indices_, whole[axis_]);
    const ValueId counts = Reshape(graph_, Equal(last, Positions(graph_, listed)), across);
    return {Put(dy_, Zeros(updates_), Combine::kAssign), Map(graph_, ScalarOp::kMul, {Take(dy_), counts})};
  }

  // An update's factor is the product of the others, which division gives only if zeros are counted apart.
  std::pair<ValueId, ValueId> OfProduct() {
    const ValueId is_zero = Equal(updates_, Zeros(updates_));
    const ValueId factors = Map(graph_, ScalarOp::kAdd, {updates_, is_zero});
    const ValueId products = Take(Put(Map(graph_, ScalarOp::kMul, {dy_, x_}), factors, Combine::kMul));
    const ValueId zero_counts = Take(Put(Zeros(y_), is_zero, Combine::kAdd));
    return {Put(dy_, updates_, Combine::kMul),
            Map(graph_, {products, factors, zero_counts, is_zero},
                [](const Scalars& in) { return Select(in[2] == in[3], in[0] / in[1], in[0].Like(0)); })};
  }

  // Ties share the gradient.
  std::pair<ValueId, ValueId> OfExtremum() {
    const ValueId x_wins = Equal(x_, y_);
    const ValueId update_wins = Equal(updates_, Take(y_));
    const ValueId share = Map(graph_, ScalarOp::kDiv, {dy_, Put(x_wins, update_wins, Combine::kAdd)});
    return {Map(graph_, ScalarOp::kMul, {share, x_wins}),
            Map(graph_, ScalarOp::kMul, {Take(share), update_wins})};
  }

  Graph& graph_;
  ValueId x_;
  ValueId indices_;
  ValueId updates_;
  ValueId y_;
  ValueId dy_;
  int64_t axis_;
};

ValueIds ScatterGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const auto [dx, dupdates] =
      ScatterGradients(graph, node, request.output_grads[0]).For(CombineOf(node.attrs));
  return node.inputs.size() == 3 ? ValueIds{dx, kNoValue, dupdates} : ValueIds{kNoValue, dupdates};
}

Signatures ScatterShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const int64_t axis = spec.attrs.As<Along>().axis;
  const TensorType& indices = spec.inputs.end()[-2];
  Signatures signatures;
  const auto offer = [&](Placement whole, Placement of_indices, Placement of_updates) {
    Signature& signature = signatures.emplace_back(Signature{{of_indices, of_updates}, {whole}});
    if (HasBase(spec)) signature.inputs.insert(signature.inputs.begin(), whole);
  };
  for (int64_t dim = 0; dim < spec.outputs[0].rank(); ++dim) {
    offer(Placement::Split(dim), kBroadcast,
          dim == axis ? kBroadcast : Placement::Split(GatheredAxis(dim, axis, indices)));
  }
  if (CombineOf(spec.attrs) != Combine::kAdd) return signatures;
  offer(kPartial, kBroadcast, kPartial);
  for (int64_t dim = 0; dim < indices.rank(); ++dim)
    offer(kPartial, Placement::Split(dim), Placement::Split(axis + dim));
  return signatures;
}

void LocalizeScatter(Attrs& attrs, const std::vector<Box>& /*inputs*/, const std::vector<Box>& outputs) {
  KeepPlaces(attrs, outputs[0]);
}

// The reverse of GatheredLayout, for indices that have axes.
Layout ScatteredLayout(const TensorType& updates, int64_t axis, const TensorType& indices) {
  std::vector<int64_t> order;
  for (const int64_t dim : updates.layout.Order(updates.shape.size())) {
    if (dim <= axis) order.push_back(dim);
    if (dim >= axis + indices.rank()) order.push_back(dim - indices.rank() + 1);
  }
  return Layout(order);
}

void ScatterLayouts(KernelSpec& spec, const Target& /*target*/) {
  const int64_t axis = spec.attrs.As<Along>().axis;
  TensorType& indices = spec.inputs.end()[-2];
  TensorType& updates = spec.inputs.back();
  TensorType& y = spec.outputs[0];
  indices.layout = Layout();
  if (HasBase(spec)) {
    y.layout = spec.inputs[0].layout;
  } else if (indices.rank() > 0) {
    y.layout = ScatteredLayout(updates, axis, indices);
  }
  updates.layout = GatheredLayout(y, axis, indices);
}

std::vector<InPlace> OverBase(const KernelSpec& spec) {
  return HasBase(spec) ? std::vector<InPlace>{{0, 0}} : std::vector<InPlace>();
}

// ---- CumSum

absl::StatusOr<Types> InferCumSum(const KernelSpec& spec) {
  RETURN_IF_ERROR(CheckAxis(spec));
  RETURN_IF_ERROR(CheckSummable(spec));
  return LikeFirst(spec);
}

ValueIds CumSumGradient(Graph& graph, const GradientRequest& request) {
  const auto [along, reverse] = request.node.attrs.As<CumSumAttrs>();
  return {CumSum(graph, request.output_grads[0], along.axis, false, !reverse)};
}

Signatures CumSumShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  for (int64_t dim = 0; dim < spec.inputs[0].rank(); ++dim) {
    if (dim != spec.attrs.As<Along>().axis)
      signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
  }
  return signatures;
}

}  // namespace

const OpDef kGather{.name = "gather",
                    .attrs = &kAttrsType<GatherAttrs>,
                    .precision = PrecisionClass::kAny,
                    .infer = InferGather,
                    .gradient = GatherGradient,
                    .signatures = GatherShardings,
                    .cuts = Cuts::kContiguous,
                    .localize = LocalizeGather,
                    .layouts = GatherLayouts};
const OpDef kScatter{.name = "scatter",
                     .attrs = &kAttrsType<ScatterAttrs>,
                     .infer = InferScatter,
                     .gradient = ScatterGradient,
                     .signatures = ScatterShardings,
                     .cuts = Cuts::kContiguous,
                     .localize = LocalizeScatter,
                     .layouts = ScatterLayouts,
                     .in_place = OverBase};
const OpDef kLastEqual{
    .name = "last_equal",
    .attrs = &kAttrsType<PlacesAttrs>,
    .infer = [](const KernelSpec& spec) -> absl::StatusOr<Types> {
      return Types{{DType::kI64, spec.inputs[0].shape}};
    },
    .decomposition =
        [](Graph& graph, const Node& node) {
          return ValueIds{LastEqualByTable(graph, node.inputs[0], node.attrs.As<PlacesAttrs>().places)};
        }};
const OpDef kCumSum{.name = "cumsum",
                    .attrs = &kAttrsType<CumSumAttrs>,
                    .infer = InferCumSum,
                    .gradient = CumSumGradient,
                    .signatures = CumSumShardings,
                    .layouts = KeepLayout};

ValueId Gather(Graph& graph, ValueId x, ValueId indices, int64_t axis) {
  return graph.Add(kGather, {x, WidenIndices(graph, indices)}, GatherAttrs{{axis}});
}

ValueId Scatter(Graph& graph, ValueId x, ValueId indices, ValueId updates, int64_t axis, Combine combine) {
  const DType dtype = graph.type(x).dtype;
  // Widening would hide from the shape rule that they differ.
  if (graph.type(updates).dtype == dtype) {
    x = Widen(graph, x);
    updates = Widen(graph, updates);
  }
  const ScatterAttrs attrs{{{axis}}, combine};
  return Convert(graph, graph.Add(kScatter, {x, WidenIndices(graph, indices), updates}, attrs), dtype);
}

ValueId CumSum(Graph& graph, ValueId x, int64_t axis, bool exclusive, bool reverse) {
  const TensorType type = graph.type(x);
  ValueId sums = graph.Add(kCumSum, {Widen(graph, x)}, CumSumAttrs{{axis}, reverse});
  if (sums == kNoValue) return sums;
  if (exclusive && type.size() > 0) {
    // Moved along by one. Subtracting x instead would lose digits, and make NaN of an infinity.
    const Shape origin(type.shape.size(), 0);
    const Shape second = Spliced(origin, axis, {1});
    sums = Slice(graph, sums, reverse ? second : origin, Spliced(type.shape, axis, {type.shape[axis] - 1}));
    sums = Pad(graph, sums, reverse ? origin : second, type.shape);
  }
  return Convert(graph, sums, type.dtype);
}

}  // namespace sluice::ops
