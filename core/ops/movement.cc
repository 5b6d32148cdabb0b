#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferReshape(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const Shape& shape = *spec.attrs.shape();
  if (ElementCount(shape) != x.size()) {
    return Invalid("Reshape input ", ToString(x.shape), " has ", x.size(), " elements, but ", ToString(shape),
                   " has ", ElementCount(shape));
  }
  return Types{{x.dtype, shape}};
}

ValueIds ReshapeGradient(Graph& graph, const GradientRequest& request) {
  return {Reshape(graph, request.output_grads[0], graph.shape(request.node.inputs[0]))};
}

// A split survives in a factor that an old and a new axis have in common.
Signatures ReshapeShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  if (spec.inputs[0].size() == 0) return signatures;
  const auto running_products = [](const Shape& shape) {
    Shape products{1};
    for (const int64_t size : shape) products.push_back(products.back() * size);
    return products;
  };
  const Shape from = running_products(spec.inputs[0].shape);
  const Shape to = running_products(spec.outputs[0].shape);
  for (int64_t i = 0; i + 1 < std::ssize(from); ++i) {
    for (int64_t j = 0; j + 1 < std::ssize(to); ++j) {
      const int64_t outer = std::lcm(from[i], to[j]);
      const int64_t end = std::gcd(from[i + 1], to[j + 1]);
      // A batch of one is split too, so that it goes on being on one rank.
      const bool single = (from[i] == from[i + 1] || to[j] == to[j + 1]) && outer == 1;
      if (end % outer != 0 || (end == outer && !single)) continue;
      signatures.push_back({{{Placement::Kind::kSplit, i, outer / from[i], from[i + 1] / end}},
                            {{Placement::Kind::kSplit, j, outer / to[j], to[j + 1] / end}}});
    }
  }
  return signatures;
}

// The layout in which `shape` finds the elements of x where they are, if there is one.
std::optional<Layout> ViewLayout(const TensorType& x, const Shape& shape) {
  const std::vector<int64_t> old_strides = x.strides();
  std::vector<int64_t> strides(shape.size());
  // From the last axis on, old axes join a run of `left` elements, `stride` apart, which new axes use up.
  int64_t left = 1;
  int64_t stride = 1;
  size_t old = x.shape.size();
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (left % shape[axis] != 0) {
      if (x.shape[--old] == 1) continue;
      if (left == 1) stride = old_strides[old];
      if (old_strides[old] != stride * left) return std::nullopt;
      left *= x.shape[old];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  std::vector<int64_t> order = Layout().Order(shape.size());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides[axis]; });
  return Layout(order);
}

void ReshapeLayouts(KernelSpec& spec, const Target& /*target*/) {
  TensorType& x = spec.inputs[0];
  TensorType& y = spec.outputs[0];
  const std::optional<Layout> view = x.size() == 0 ? std::nullopt : ViewLayout(x, y.shape);
  if (!view) x.layout = Layout();
  y.layout = view.value_or(Layout());
  // Axes of size 1 may go anywhere, so they go where kernels expect them.
  for (const Layout& usual : {Layout::ChannelsLast(y.shape.size()), Layout()}) {
    if (y.SameOrderAs(usual)) y.layout = usual;
  }
}

std::vector<int64_t> Inverse(const std::vector<int64_t>& order) {
  std::vector<int64_t> inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

absl::StatusOr<Types> InferTranspose(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const Shape& order = spec.attrs.As<TransposeAttrs>().order;
  if (!std::ranges::is_permutation(order, Layout().Order(x.shape.size()))) {
    return Invalid("Transpose order ", ToString(order), " must name each axis of ", ToString(x.shape),
                   " once");
  }
  Shape shape;
  for (const int64_t axis : order) shape.push_back(x.shape[axis]);
  return Types{{x.dtype, shape}};
}

ValueIds TransposeGradient(Graph& graph, const GradientRequest& request) {
  return {Transpose(graph, request.output_grads[0], Inverse(request.node.attrs.As<TransposeAttrs>().order))};
}

Signatures TransposeShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  const Shape& order = spec.attrs.As<TransposeAttrs>().order;
  for (int64_t dim = 0; dim < std::ssize(order); ++dim) {
    signatures.push_back({{Placement::Split(order[dim])}, {Placement::Split(dim)}});
  }
  return signatures;
}

// Nothing moves: the output's layout says where the elements already are.
void TransposeLayouts(KernelSpec& spec, const Target& /*target*/) {
  const std::vector<int64_t> renamed = Inverse(spec.attrs.As<TransposeAttrs>().order);
  std::vector<int64_t> order = spec.inputs[0].layout.Order(renamed.size());
  for (int64_t& axis : order) axis = renamed[axis];
  spec.outputs[0].layout = Layout(order);
}

absl::StatusOr<Types> InferBox(const KernelSpec& spec, const Shape& inner, const Shape& outer) {
  const Shape& starts = spec.attrs.As<BoxAttrs>().starts;
  bool inside = inner.size() == outer.size() && starts.size() == outer.size();
  for (size_t i = 0; inside && i < outer.size(); ++i)
    inside = starts[i] >= 0 && starts[i] <= outer[i] - inner[i];
  if (!inside) {
    return Invalid(spec.op->name, ": the box ", ToString(inner), " at ", ToString(starts), " is not within ",
                   ToString(outer));
  }
  return Types{{spec.inputs[0].dtype, *spec.attrs.shape()}};
}

absl::StatusOr<Types> InferSlice(const KernelSpec& spec) {
  return InferBox(spec, *spec.attrs.shape(), spec.inputs[0].shape);
}

absl::StatusOr<Types> InferPad(const KernelSpec& spec) {
  return InferBox(spec, spec.inputs[0].shape, *spec.attrs.shape());
}

// Slice and pad are each other's gradient.
ValueIds BoxGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const auto opposite = node.op == &kSlice ? Pad : Slice;
  return {opposite(graph, request.output_grads[0], node.attrs.As<BoxAttrs>().starts,
                   graph.shape(node.inputs[0]))};
}

// A split of each piece of `size` along the axis.
Placement SplitPieces(const TensorType& type, int64_t dim, int64_t size) {
  return {Placement::Kind::kSplit, dim, type.shape[dim] / size};
}

// An axis that is cut may be split too, within each of the equal pieces that the cuts are between.
Signatures BoxShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures{{{kPartial}, {kPartial}}};
  const TensorType& x = spec.inputs[0];
  const TensorType& y = spec.outputs[0];
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const int64_t piece =
        std::gcd(std::gcd(x.shape[dim], y.shape[dim]), spec.attrs.As<BoxAttrs>().starts[dim]);
    if (x.shape[dim] == y.shape[dim]) {
      signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
    } else if (piece > 1 && std::min(x.shape[dim], y.shape[dim]) > 0) {
      signatures.push_back({{SplitPieces(x, dim, piece)}, {SplitPieces(y, dim, piece)}});
    }
  }
  return signatures;
}

void LocalizeBox(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  const Box& x = inputs[0];
  Shape& starts = attrs.As<BoxAttrs>().starts;
  for (size_t dim = 0; dim < starts.size(); ++dim) {
    if (x.shape[dim] == x.whole[dim]) continue;
    const int64_t common = std::gcd(x.shape[dim], x.whole[dim]);
    starts[dim] = starts[dim] / (x.whole[dim] / common) * (x.shape[dim] / common);
  }
}

// Row-major is only ever a default, so it yields to any other layout.
void ShareOneLayout(KernelSpec& spec, const Target& /*target*/) {
  const auto weight = [](const TensorType& type) { return type.layout.row_major() ? -1 : type.size(); };
  const Layout layout = std::ranges::max_element(spec.inputs, {}, weight)->layout;
  for (TensorType& input : spec.inputs) input.layout = layout;
  spec.outputs[0].layout = layout;
}

absl::StatusOr<Types> InferConcat(const KernelSpec& spec) {
  if (spec.inputs.empty()) return Invalid("concat needs at least one input");
  const TensorType& first = spec.inputs[0];
  const int64_t axis = spec.attrs.As<Along>().axis;
  if (axis < 0 || axis >= first.rank())
    return Invalid("concat input ", ToString(first.shape), " has no axis ", axis);
  Shape shape = first.shape;
  int64_t total = 0;
  for (const TensorType& part : spec.inputs) {
    if (part.rank() == first.rank()) shape[axis] = part.shape[axis];
    if (part.dtype != first.dtype || part.shape != shape) {
      return Invalid("concat inputs ", ToString(first), " and ", ToString(part),
                     " must have one type, and may differ in size only along axis ", axis);
    }
    if (__builtin_add_overflow(total, shape[axis], &total))
      return Invalid("concat has more than 2^48 elements");
  }
  shape[axis] = total;
  return Types{{first.dtype, shape}};
}

ValueIds ConcatGradient(Graph& graph, const GradientRequest& request) {
  const int64_t axis = request.node.attrs.As<Along>().axis;
  const ValueId dy = request.output_grads[0];
  Shape starts(graph.shape(dy).size(), 0);
  ValueIds grads;
  for (const ValueId part : request.node.inputs) {
    const Shape shape = graph.shape(part);
    grads.push_back(request.wanted[grads.size()] ? Slice(graph, dy, starts, shape) : kNoValue);
    starts[axis] += shape[axis];
  }
  return grads;
}

Signatures ConcatShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const int64_t axis = spec.attrs.As<Along>().axis;
  Signatures signatures{{{spec.inputs.size(), kPartial}, {kPartial}}};
  for (int64_t dim = 0; dim < spec.outputs[0].rank(); ++dim) {
    const Placement split = Placement::Split(dim);
    if (dim != axis) signatures.push_back({{spec.inputs.size(), split}, {split}});
  }
  int64_t piece = 0;
  for (const TensorType& part : spec.inputs) {
    if (part.shape[axis] == 0) return signatures;
    piece = std::gcd(piece, part.shape[axis]);
  }
  if (piece == 1) return signatures;
  Signature& along = signatures.emplace_back(Signature{{}, {SplitPieces(spec.outputs[0], axis, piece)}});
  for (const TensorType& part : spec.inputs) along.inputs.push_back(SplitPieces(part, axis, piece));
  return signatures;
}

}  // namespace

const OpDef kReshape{.name = "reshape",
                     .attrs = &kAttrsType<ReshapeAttrs>,
                     .kind = OpKind::kView,
                     .precision = PrecisionClass::kAny,
                     .infer = InferReshape,
                     .gradient = ReshapeGradient,
                     .signatures = ReshapeShardings,
                     .layouts = ReshapeLayouts};
const OpDef kTranspose{.name = "transpose",
                       .attrs = &kAttrsType<TransposeAttrs>,
                       .kind = OpKind::kView,
                       .precision = PrecisionClass::kAny,
                       .infer = InferTranspose,
                       .gradient = TransposeGradient,
                       .signatures = TransposeShardings,
                       .layouts = TransposeLayouts};
const OpDef kSlice{.name = "slice",
                   .attrs = &kAttrsType<BoxAttrs>,
                   .precision = PrecisionClass::kAny,
                   .infer = InferSlice,
                   .gradient = BoxGradient,
                   .signatures = BoxShardings,
                   .localize = LocalizeBox,
                   .layouts = ShareOneLayout};
const OpDef kPad{.name = "pad",
                 .attrs = &kAttrsType<BoxAttrs>,
                 .precision = PrecisionClass::kAny,
                 .infer = InferPad,
                 .gradient = BoxGradient,
                 .signatures = BoxShardings,
                 .localize = LocalizeBox,
                 .layouts = ShareOneLayout};
const OpDef kConcat{.name = "concat",
                    .attrs = &kAttrsType<Along>,
                    .precision = PrecisionClass::kAny,
                    .infer = InferConcat,
                    .gradient = ConcatGradient,
                    .signatures = ConcatShardings,
                    .layouts = ShareOneLayout};

ValueId Reshape(Graph& graph, ValueId x, const Shape& shape) {
  return graph.shape(x) == shape ? x : graph.Add(kReshape, {x}, ReshapeAttrs{shape});
}

ValueId Transpose(Graph& graph, ValueId x, const std::vector<int64_t>& order) {
  return graph.Add(kTranspose, {x}, TransposeAttrs{order});
}

ValueId Slice(Graph& graph, ValueId x, const Shape& starts, const Shape& shape) {
  return graph.Add(kSlice, {x}, BoxAttrs{starts, shape});
}

ValueId Pad(Graph& graph, ValueId x, const Shape& starts, const Shape& shape) {
  return graph.Add(kPad, {x}, BoxAttrs{starts, shape});
}

ValueId Concat(Graph& graph, const ValueIds& parts, int64_t axis) {
  return graph.Add(kConcat, parts, Along{axis});
}

}  // namespace sluice::ops
