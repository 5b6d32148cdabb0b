// Ops that are made of primitives, for the public API and the ONNX importer alike. Axes count from the front.
#pragma once

#include "core/ops/build.h"

namespace sluice::ops {

enum class SoftmaxForm : uint8_t {
  kPlain,
  kLogarithm,
  kZeroIfAllMasked,  // Where kPlain gives NaN.
};
ValueId Softmax(Graph& graph, ValueId x, int64_t axis, SoftmaxForm form);

// These four keep the reduced axes, with size 1.
ValueId Mean(Graph& graph, ValueId x, const Shape& axes);
ValueId Min(Graph& graph, ValueId x, const Shape& axes);
ValueId Product(Graph& graph, ValueId x, const Shape& axes);
// The least, or the greatest, of the i64 `indices` at which x is `extreme` or NaN.
ValueId IndexOf(Graph& graph, ValueId x, ValueId extreme, ValueId indices, int64_t axis, bool last);

// Each element's i64 index along one axis of x, in a shape that broadcasts to x.
ValueId PlacesAlong(Graph& graph, ValueId x, int64_t axis);

// The `count` elements from `start` on, along one axis.
ValueId Part(Graph& graph, ValueId x, int64_t axis, int64_t start, int64_t count);
// Joins tensors of one shape along a new axis.
ValueId Stack(Graph& graph, ValueIds parts, int64_t axis);

// x at `starts` in a tensor of `shape`, and round it the scalar `fill`, or zeros for kNoValue.
ValueId PadWith(Graph& graph, ValueId x, const Shape& starts, const Shape& shape, ValueId fill);
// x at `start` on an axis of `size`, and round it its own elements. It must have some.
enum class Continuation : uint8_t { kEdge, kReflect, kWrap };
ValueId Continue(Graph& graph, ValueId x, int64_t axis, int64_t start, int64_t size, Continuation how);

// One axis of an average pooling, for Resample. With `counts_padding`, its divisors count the padding.
struct PoolingAxis {
  int64_t sources = 0;
  int64_t results = 0;
  int64_t window = 1;
  int64_t stride = 1;
  int64_t before = 0;
  int64_t after = 0;
};
Taps PoolingTaps(const PoolingAxis& axis, bool counts_padding);

// The matrices in the last two axes of x, with zeros below or above the i64 scalar `diagonal`.
ValueId Triangle(Graph& graph, ValueId x, ValueId diagonal, bool upper);

}  // namespace sluice::ops
