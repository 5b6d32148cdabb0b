#include "core/ops/composed.h"

#include <cmath>
#include <utility>

namespace sluice::ops {
namespace {

// Reverses the order of a type's values, without overflow.
ValueId Mirror(Graph& graph, ValueId x) {
  return Map(graph, {x}, [](const Scalars& v) { return IsFloat(v[0].dtype()) ? -v[0] : -1 - v[0]; });
}

// Where position n, which may lie outside an axis of `size`, reads from.
Scalar Inside(Scalar n, int64_t size, Continuation how) {
  const Scalar last = n.Like(static_cast<double>(size - 1));
  if (how == Continuation::kEdge || size == 1)
    return Apply(ScalarOp::kMin, Apply(ScalarOp::kMax, n, n.Like(0)), last);
  const Scalar period = n.Like(static_cast<double>(how == Continuation::kWrap ? size : 2 * (size - 1)));
  const Scalar phase = Apply(ScalarOp::kRem, Apply(ScalarOp::kRem, n, period) + period, period);
  return Select(phase <= last, phase, period - phase);
}

}  // namespace

ValueId Softmax(Graph& graph, ValueId x, int64_t axis, SoftmaxForm form) {
  using enum ScalarOp;
  const ValueId shift = Map(graph, {DetachedMax(graph, x, axis)},
                            [](const Scalars& v) { return Select(v[0] == -HUGE_VAL, v[0].Like(0), v[0]); });
  const ValueId shifted = Map(graph, kSub, {x, shift});
  const ValueId powers = Map(graph, kExp, {shifted});
  const ValueId total = Reduce(graph, kReduceSum, powers, {axis});
  if (form == SoftmaxForm::kLogarithm) return Map(graph, kSub, {shifted, Map(graph, kLog, {total})});
  // Only a row of -inf has a total below 1. Its NaN is added last, so that none arises in the gradient of a
  // model that replaces it, as PyTorch's exported attention does.
  const ValueId inverse =
      Map(graph, {total}, [](const Scalars& v) { return 1 / Select(v[0] == 0, v[0].Like(1), v[0]); });
  const ValueId result = Map(graph, kMul, {powers, inverse});
  if (form == SoftmaxForm::kZeroIfAllMasked) return result;
  const ValueId undefined =
      Map(graph, {total}, [](const Scalars& v) { return Select(v[0] == 0, v[0].Like(NAN), v[0].Like(0)); });
  return Map(graph, kAdd, {result, undefined});
}

ValueId Mean(Graph& graph, ValueId x, const Shape& axes) {
  const ValueId sum = Reduce(graph, kReduceSum, x, axes);
  if (!graph.status().ok()) return kNoValue;
  int64_t count = 1;
  for (const int64_t axis : axes) count *= graph.shape(x)[axis];
  return Map(graph, {sum}, [&](const Scalars& v) { return v[0] / static_cast<double>(count); });
}

ValueId Min(Graph& graph, ValueId x, const Shape& axes) {
  return Mirror(graph, Reduce(graph, kReduceMax, Mirror(graph, x), axes));
}

// By halves, since no kernel multiplies along an axis.
ValueId Product(Graph& graph, ValueId x, const Shape& axes) {
  for (const int64_t axis : axes) {
    while (graph.status().ok() && graph.shape(x)[axis] != 1) {
      Shape shape = graph.shape(x);
      const int64_t size = std::exchange(shape[axis], 1);
      if (size % 2 != 0 || size == 0) {
        x = Concat(graph, {x, Fill(graph, shape, graph.type(x).dtype, 1)}, axis);
        continue;
      }
      x = Map(graph, ScalarOp::kMul,
              {Part(graph, x, axis, 0, size / 2), Part(graph, x, axis, size / 2, size / 2)});
    }
  }
  return x;
}

// The least index is the greatest of the negated ones.
ValueId IndexOf(Graph& graph, ValueId x, ValueId extreme, ValueId indices, int64_t axis, bool last) {
  constexpr double kBelowAll = -0x1p48;
  const double sign = last ? 1 : -1;
  const ValueId candidates = Map(graph, {x, extreme, indices}, [&](const Scalars& v) {
    const Scalar index = v[2] * sign;
    return Select(v[0] == v[1], index, Select(v[0] == v[0], index.Like(kBelowAll), index));
  });
  return Map(graph, {Reduce(graph, kReduceMax, candidates, {axis})},
             [&](const Scalars& v) { return v[0] * sign; });
}

ValueId PlacesAlong(Graph& graph, ValueId x, int64_t axis) {
  if (!graph.status().ok()) return kNoValue;
  Shape line(graph.type(x).rank() - axis, 1);
  line[0] = graph.shape(x)[axis];
  return Iota(graph, line, 0);
}

ValueId Part(Graph& graph, ValueId x, int64_t axis, int64_t start, int64_t count) {
  Shape shape = graph.shape(x);
  if (!graph.status().ok() || count == shape[axis]) return x;
  Shape starts(shape.size(), 0);
  starts[axis] = start;
  shape[axis] = count;
  return Slice(graph, x, starts, shape);
}

ValueId Stack(Graph& graph, ValueIds parts, int64_t axis) {
  for (ValueId& part : parts) {
    Shape shape = graph.shape(part);
    shape.insert(shape.begin() + std::min(axis, std::ssize(shape)), 1);
    part = Reshape(graph, part, shape);
  }
  return Concat(graph, parts, axis);
}

ValueId PadWith(Graph& graph, ValueId x, const Shape& starts, const Shape& shape, ValueId fill) {
  Shape inner = graph.shape(x);
  if (inner == shape || !graph.status().ok()) return x;
  const ValueId padded = Pad(graph, x, starts, shape);
  if (fill == kNoValue) return padded;
  Shape outer = shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (inner[axis] == outer[axis]) inner[axis] = outer[axis] = 1;
  }
  const ValueId inside = Pad(graph, Fill(graph, inner, DType::kBool, 1), starts, outer);
  return Map(graph, {inside, padded, fill}, [](const Scalars& v) { return Select(v[0], v[1], v[2]); });
}

ValueId Continue(Graph& graph, ValueId x, int64_t axis, int64_t start, int64_t size, Continuation how) {
  if (!graph.status().ok() || graph.shape(x)[axis] == size) return x;
  const ValueId sources = Map(graph, {Iota(graph, {size}, 0)}, [&](const Scalars& n) {
    return Inside(n[0] - static_cast<double>(start), graph.shape(x)[axis], how);
  });
  return Gather(graph, x, sources, axis);
}

ValueId Triangle(Graph& graph, ValueId x, ValueId diagonal, bool upper) {
  const int64_t last = graph.type(x).rank() - 1;
  const ValueId kept =
      Map(graph, {PlacesAlong(graph, x, last - 1), PlacesAlong(graph, x, last), diagonal},
          [&](const Scalars& v) { return upper ? v[2] <= v[1] - v[0] : v[1] - v[0] <= v[2]; });
  return Map(graph, {kept, x}, [](const Scalars& v) { return Select(v[0], v[1], v[1].Like(0)); });
}

Taps PoolingTaps(const PoolingAxis& axis, bool counts_padding) {
  Taps taps(axis.results);
  for (int64_t result = 0; result < axis.results; ++result) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < axis.window; ++tap) {
      const int64_t source = result * axis.stride - axis.before + tap;
      const bool inside = source >= 0 && source < axis.sources;
      if (inside) taps[result].emplace_back(source, 0);
      count += inside || (counts_padding && source < axis.sources + axis.after) ? 1 : 0;
    }
    for (auto& [source, weight] : taps[result]) weight = 1 / static_cast<double>(count);
  }
  return taps;
}

}  // namespace sluice::ops
