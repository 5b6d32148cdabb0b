// Convolutions of 1 to 3 spatial axes and any padding, in terms of the two-dimensional primitives.
#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// With sizes of at most kMaxSide, these keep every sum and product below within 64 bits.
constexpr int64_t kMaxSide = int64_t{1} << 30;
constexpr int64_t kMaxDilation = int64_t{1} << 14;

// One spatial axis.
struct Axis {
  int64_t size = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t before = 0;
  int64_t after = 0;
  int64_t dilation = 1;

  int64_t window() const { return (taps - 1) * dilation + 1; }
  int64_t padded() const { return before + size + after; }
  // The size of a transposed convolution's result, before and after its pads are cut.
  int64_t spread() const { return (size - 1) * stride + window(); }
  int64_t cut() const { return spread() - before - after; }
};
using Axes = std::vector<Axis>;

absl::Status CheckChannels(std::string_view op, const Shape& x, const Shape& w, int64_t groups,
                           bool transposed) {
  if (groups < 1 || x[1] % groups != 0 || w[0] % groups != 0) {
    return Invalid(op, " has ", groups, " groups, which must divide the channels of its input ", ToString(x),
                   " and axis 0 of its weight ", ToString(w));
  }
  if (ElementCount(w) == 0) return Invalid(op, " weight ", ToString(w), " must not be empty");
  const int64_t expected = transposed ? w[0] : w[1] * groups;
  if (x[1] == expected) return absl::OkStatus();
  return Invalid(op, " input ", ToString(x), " has ", x[1], " channels, weight ", ToString(w), " expects ",
                 expected);
}

absl::StatusOr<Axes> CheckedAxes(std::string_view op, const Shape& x, const Shape& w,
                                 const ConvGeometry& geometry, bool transposed) {
  const size_t count = x.size() - 2;
  const struct {
    std::string_view name;
    const Shape& values;
    int64_t least;
    int64_t most;
  } lists[] = {{"strides", geometry.strides, 1, kMaxSide},
               {"dilations", geometry.dilations, 1, kMaxDilation},
               {"leading pads", geometry.pads_before, transposed ? -kMaxSide : 0, kMaxSide},
               {"trailing pads", geometry.pads_after, transposed ? -kMaxSide : 0, kMaxSide}};
  for (const auto& [name, values, least, most] : lists) {
    if (values.size() != count || std::ranges::min(values) < least || std::ranges::max(values) > most) {
      return Invalid(op, " has the ", name, " ", ToString(values), ", but needs one from ", least, " to ",
                     most, " for each spatial axis of ", ToString(x));
    }
  }
  Axes axes;
  for (size_t i = 0; i < count; ++i) {
    const Axis axis{x[2 + i],
                    w[2 + i],
                    geometry.strides[i],
                    geometry.pads_before[i],
                    geometry.pads_after[i],
                    geometry.dilations[i]};
    if (axis.size < 1 || std::max(axis.size, axis.taps) > kMaxSide) {
      return Invalid(op, " input ", ToString(x), " and weight ", ToString(w),
                     " must have spatial sizes from 1 to 2^30");
    }
    if (!transposed && axis.padded() < axis.window()) {
      return Invalid(op, " input ", ToString(x), " with pads ", axis.before, " and ", axis.after, " on axis ",
                     2 + i, " is smaller than the window ", ToString(Shape(w.begin() + 2, w.end())),
                     axis.dilation == 1 ? "" : absl::StrCat(" at dilation ", axis.dilation));
    }
    if (transposed && axis.cut() < 1) {
      return Invalid(op, " of input ", ToString(x), " and weight ", ToString(w), " with pads ", axis.before,
                     " and ", axis.after, " leaves nothing on axis ", 2 + i, ", whose window is ",
                     axis.window());
    }
    axes.push_back(axis);
  }
  return axes;
}

absl::StatusOr<Axes> Check(const Graph& graph, ValueId x, ValueId weight, ValueId bias,
                           const ConvGeometry& geometry, bool transposed) {
  RETURN_IF_ERROR(graph.status());
  std::string op = transposed ? "ConvTranspose" : "Conv";
  const TensorType input = graph.type(x);
  const Shape w = graph.shape(weight);
  if (input.rank() < 3 || input.rank() > 5)
    return Invalid(op, " input ", ToString(input.shape), " must be [N,C] and 1 to 3 spatial axes");
  absl::StrAppend(&op, input.rank() - 2, "d");
  RETURN_IF_ERROR(CheckFloats(op + " input", input, input.rank()));
  RETURN_IF_ERROR(CheckFloats(op + " weight", graph.type(weight), input.rank()));
  if (graph.type(weight).dtype != input.dtype) {
    return Invalid(op, " input ", ToString(input), " and weight ", ToString(graph.type(weight)),
                   " must have one type; cast one of them");
  }
  RETURN_IF_ERROR(CheckChannels(op, input.shape, w, geometry.groups, transposed));
  const TensorType vector{input.dtype, {transposed ? w[1] * geometry.groups : w[0]}};
  if (bias != kNoValue && graph.type(bias) != vector)
    return Invalid(op, " bias is ", ToString(graph.type(bias)), ", but must be ", ToString(vector));
  return CheckedAxes(op, input.shape, w, geometry, transposed);
}

// Adds `before` and `after` zeros to the height and width of `x`, and takes away where they are negative.
ValueId Reframe(Graph& graph, ValueId x, const Shape& before, const Shape& after) {
  if (!graph.status().ok()) return kNoValue;
  Shape grown = graph.shape(x);
  Shape kept = grown;
  Shape pad_starts(4);
  Shape slice_starts(4);
  for (size_t i = 0; i < 2; ++i) {
    pad_starts[2 + i] = std::max<int64_t>(before[i], 0);
    slice_starts[2 + i] = std::max<int64_t>(-before[i], 0);
    grown[2 + i] += pad_starts[2 + i] + std::max<int64_t>(after[i], 0);
    kept[2 + i] += before[i] + after[i];
  }
  if (grown != graph.shape(x)) x = Pad(graph, x, pad_starts, grown);
  return kept == grown ? x : Slice(graph, x, slice_starts, kept);
}

ValueId Forward2d(Graph& graph, ValueId x, ValueId weight, const Axis& h, const Axis& w, int64_t groups) {
  const Shape pads{std::min(h.before, h.after), std::min(w.before, w.after)};
  x = Reframe(graph, x, {h.before - pads[0], w.before - pads[1]}, {h.after - pads[0], w.after - pads[1]});
  return Conv(graph, x, weight, {{h.stride, w.stride}, pads}, {h.dilation, w.dilation}, groups);
}

ValueId Transposed2d(Graph& graph, ValueId x, ValueId weight, const Axis& h, const Axis& w, int64_t groups) {
  if (!graph.status().ok()) return kNoValue;
  Shape shape{graph.shape(x)[0], graph.shape(weight)[1] * groups};
  Shape pads;
  Shape before;
  Shape after;
  for (const Axis& axis : {h, w}) {
    // The primitive cuts both ends alike, but may leave less than a stride more at the far one.
    const int64_t pad = std::max<int64_t>(std::min(axis.before, axis.after + axis.stride - 1), 0);
    const int64_t far_pad = std::clamp(axis.after, pad - axis.stride + 1, pad);
    shape.push_back(axis.spread() - pad - far_pad);
    pads.push_back(pad);
    before.push_back(pad - axis.before);
    after.push_back(far_pad - axis.after);
  }
  const ConvAttrs attrs{{h.stride, w.stride}, pads, {h.dilation, w.dilation}, groups, shape};
  return Reframe(graph, graph.Add(kConvGradInput, {x, weight}, attrs), before, after);
}

// [points, taps]: the slice that each tap of each point touches. Padding is out of the range of `slices`.
ValueId DepthIndices(Graph& graph, const Axis& depth, int64_t points, int64_t slices) {
  return Map(graph, {Iota(graph, {points, 1}, 0), Iota(graph, {depth.taps}, 0)}, [&](const Scalars& v) {
    const Scalar index = v[0] * static_cast<double>(depth.stride) +
                         v[1] * static_cast<double>(depth.dilation) - static_cast<double>(depth.before);
    return Select(index < 0, index.Like(static_cast<double>(slices)), index);
  });
}

// The taps in depth become channels, and the points in depth become samples.
ValueId Forward3d(Graph& graph, ValueId x, ValueId weight, const Axes& axes, int64_t groups) {
  const Shape in = graph.shape(x);
  const Shape w = graph.shape(weight);
  const Axis& depth = axes[0];
  const int64_t points = (depth.padded() - depth.window()) / depth.stride + 1;
  x = Gather(graph, x, DepthIndices(graph, depth, points, depth.size), 2);
  if (!graph.status().ok()) return kNoValue;
  // With the taps before a group's channels, a channels-last image is copied in runs.
  x = Reshape(graph, x, {in[0], groups, w[1], points, w[2], in[3], in[4]});
  x = Reshape(graph, Transpose(graph, x, {0, 3, 1, 4, 2, 5, 6}),
              {in[0] * points, in[1] * w[2], in[3], in[4]});
  weight = Reshape(graph, Transpose(graph, weight, {0, 2, 1, 3, 4}), {w[0], w[1] * w[2], w[3], w[4]});
  const ValueId y = Forward2d(graph, x, weight, axes[1], axes[2], groups);
  if (!graph.status().ok()) return kNoValue;
  const Shape out = graph.shape(y);
  return Transpose(graph, Reshape(graph, y, {in[0], points, out[1], out[2], out[3]}), {0, 2, 1, 3, 4});
}

// The adjoint of Forward3d.
ValueId Transposed3d(Graph& graph, ValueId x, ValueId weight, const Axes& axes, int64_t groups) {
  const Shape in = graph.shape(x);
  const Shape w = graph.shape(weight);
  const Axis& depth = axes[0];
  x = Reshape(graph, Transpose(graph, x, {0, 2, 1, 3, 4}), {in[0] * in[2], in[1], in[3], in[4]});
  ValueId y = Transposed2d(graph, x, Reshape(graph, weight, {w[0], w[1] * w[2], w[3], w[4]}), axes[1],
                           axes[2], groups);
  const Shape out{in[0], w[1] * groups, depth.cut(), axes[1].cut(), axes[2].cut()};
  if (!graph.status().ok()) return kNoValue;
  y = Transpose(graph, Reshape(graph, y, {in[0], in[2], out[1], w[2], out[3], out[4]}), {0, 2, 1, 3, 4, 5});
  const ValueId zeros = Fill(graph, out, graph.type(y).dtype, 0);
  return Scatter(graph, zeros, DepthIndices(graph, depth, depth.size, out[2]), y, 2, Combine::kAdd);
}

ValueId Convolve(Graph& graph, ValueId x, ValueId weight, ValueId bias, const ConvGeometry& geometry,
                 bool transposed) {
  const absl::StatusOr<Axes> axes = Check(graph, x, weight, bias, geometry, transposed);
  graph.Fail(axes.status());
  if (!axes.ok()) return kNoValue;
  const auto planar = transposed ? Transposed2d : Forward2d;
  ValueId y = kNoValue;
  if (axes->size() == 1) {
    const auto one_row = [&](ValueId value) {
      const Shape shape = graph.shape(value);
      return Reshape(graph, value, {shape[0], shape[1], 1, shape[2]});
    };
    const ValueId row = one_row(x);
    y = planar(graph, row, one_row(weight), {}, axes->front(), geometry.groups);
    if (const Shape out = graph.shape(y); y != kNoValue) y = Reshape(graph, y, {out[0], out[1], out[3]});
  } else if (axes->size() == 2) {
    y = planar(graph, x, weight, axes->front(), axes->back(), geometry.groups);
  } else {
    y = (transposed ? Transposed3d : Forward3d)(graph, x, weight, *axes, geometry.groups);
  }
  return bias == kNoValue ? y : Map(graph, ScalarOp::kAdd, {y, PerChannel(graph, bias, y)});
}

}  // namespace

ValueId Convolution(Graph& graph, ValueId x, ValueId weight, ValueId bias, const ConvGeometry& geometry) {
  return Convolve(graph, x, weight, bias, geometry, false);
}

ValueId TransposedConvolution(Graph& graph, ValueId x, ValueId weight, ValueId bias,
                              const ConvGeometry& geometry) {
  return Convolve(graph, x, weight, bias, geometry, true);
}

}  // namespace sluice::ops
