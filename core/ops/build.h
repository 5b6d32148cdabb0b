// Functions that add primitive ops to a graph, filling in their attributes. Axes count from the front.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "core/backend/expr.h"
#include "core/graph/graph.h"
#include "core/initializer.h"
#include "core/ops/ops.h"
#include "core/sampling_options.h"

namespace sluice::ops {

using Scalars = std::vector<Scalar>;

// From a scalar for each input to one for each output.
using Formula = std::function<Scalars(ExprBuilder&, const Scalars&)>;

struct Traced {
  Expr expr;
  ValueIds inputs;  // Those that the formula reads, once each.
};
Traced Trace(const Graph& graph, const ValueIds& inputs, const Formula& formula);

// An elementwise node. Its shape is that of the inputs broadcast together, unless given.
ValueIds MapMany(Graph& graph, const ValueIds& inputs, const Formula& formula,
                 const std::optional<Shape>& shape = std::nullopt);
ValueId Map(Graph& graph, const ValueIds& inputs, const std::function<Scalar(const Scalars&)>& formula);
ValueId Map(Graph& graph, ScalarOp op, const ValueIds& inputs);

// Gives `results`, which have one shape, as the outputs of one node. That repeats those of the elementwise
// nodes from `first` on which lead to them and which `joins` accepts; it is asked about other nodes that lead
// there too.
ValueIds AsOneNode(Graph& graph, size_t first, const ValueIds& results,
                   const std::function<bool(const Node&)>& joins);
// Repeats an elementwise node's formula over other operands.
Scalars ResultsOf(ExprBuilder& builder, const Node& node, const Scalars& operands);
// As one formula, its gradient needs only x.
inline Scalar SquaredRelu(Scalar x) { return Apply(ScalarOp::kRelu, x) * Apply(ScalarOp::kRelu, x); }
inline Scalar Logistic(Scalar x) { return Apply(ScalarOp::kLogistic, x); }
// x times the normal distribution's cumulative function, or its approximation by tanh. Its gradient needs
// only x.
Scalar Gelu(Scalar x, bool approximate);

// from, from + 1, ..., to - 1.
Shape AxisRange(int64_t from, int64_t to);

// x itself, if it has that type.
ValueId Convert(Graph& graph, ValueId x, DType dtype);
ValueId Fill(Graph& graph, const Shape& shape, DType dtype, double value);
bool BroadcastsTo(const Shape& from, const Shape& to);
ValueId BroadcastTo(Graph& graph, ValueId x, const Shape& shape);
// A new tensor with the values and sharding of x.
ValueId Copy(Graph& graph, ValueId x, const Layout& layout);
// The scalar op that an elementwise node applies to its inputs, in order, if that is all that it does and
// all operands have one type. A plain copy gives kInput.
std::optional<ScalarOp> SoleScalarOp(const Graph& graph, const Node& node);

// `op` is kReduceSum or kReduceMax. 16-bit floats go by way of f32.
ValueId Reduce(Graph& graph, const OpDef& op, ValueId x, std::vector<int64_t> axes);
// A maximum that passes no gradient back, for shifts that cancel.
ValueId DetachedMax(Graph& graph, ValueId x, int64_t axis);
ValueId SumAll(Graph& graph, ValueId x);
// Undoes a broadcast from `shape`, as a gradient must.
ValueId SumTo(Graph& graph, ValueId x, const Shape& shape);

ValueId Reshape(Graph& graph, ValueId x, const Shape& shape);
ValueId Transpose(Graph& graph, ValueId x, const std::vector<int64_t>& order);
ValueId Slice(Graph& graph, ValueId x, const Shape& starts, const Shape& shape);
ValueId Pad(Graph& graph, ValueId x, const Shape& starts, const Shape& shape);
ValueId Concat(Graph& graph, const ValueIds& parts, int64_t axis);

// These three take any element type that expressions have, and integer indices of any width.
ValueId Gather(Graph& graph, ValueId x, ValueId indices, int64_t axis);
ValueId Scatter(Graph& graph, ValueId x, ValueId indices, ValueId updates, int64_t axis, Combine combine);
// An exclusive sum leaves each element out of its own.
ValueId CumSum(Graph& graph, ValueId x, int64_t axis, bool exclusive = false, bool reverse = false);

ValueId Iota(Graph& graph, const Shape& shape, int64_t axis);
ValueId Random(Graph& graph, const Shape& shape, uint64_t key, bool normal, ValueId step = kNoValue);
// The values that `initializer` gives to the tensor `name`.
ValueId Initialize(Graph& graph, const TensorType& type, const Initializer& initializer, uint64_t seed,
                   std::string_view name);

ValueId MatMul(Graph& graph, ValueId a, ValueId b, bool transpose_a = false, bool transpose_b = false);
// For an `a` of any rank, whose last axis is summed over.
ValueId MatMulRows(Graph& graph, ValueId a, ValueId b, bool transpose_b);
// NumPy's matmul: a vector counts as one row or column, and the axes before the last two broadcast.
ValueId BroadcastMatMul(Graph& graph, ValueId a, ValueId b);
// a[i] b[i] + bias[i]. `bias` may be empty.
ValueIds GroupedMatMul(Graph& graph, const ValueIds& a, const ValueIds& b, const ValueIds& bias,
                       bool transpose_a = false, bool transpose_b = false);

struct Window {
  Shape strides{1, 1};
  Shape pads{0, 0};
};
ValueId Conv(Graph& graph, ValueId x, ValueId weight, const Window& window, const Shape& dilations = {1, 1},
             int64_t groups = 1);

// For x of 1 to 3 spatial axes; each list has an entry for each of them.
struct ConvGeometry {
  Shape strides;
  Shape pads_before;
  Shape pads_after;
  Shape dilations;
  int64_t groups = 1;
};
// The weight is [O,C/groups,...]. `bias` may be kNoValue.
ValueId Convolution(Graph& graph, ValueId x, ValueId weight, ValueId bias, const ConvGeometry& geometry);
// The weight is [C,O/groups,...]. Pads are cut from the whole result; a negative one adds to it, as PyTorch's
// output_padding does.
ValueId TransposedConvolution(Graph& graph, ValueId x, ValueId weight, ValueId bias,
                              const ConvGeometry& geometry);

ValueId MaxPool(Graph& graph, ValueId x, const Shape& size, const Window& window);

// One axis of an upsampled image: its size, and the source pixels for each of its own.
struct Resampling {
  int64_t size = 0;
  float step = 0;
};
ValueId Upsample(Graph& graph, ValueId x, const Resampling& height, const Resampling& width);

ValueId GridSample(Graph& graph, ValueId x, ValueId grid, const GridSampleOptions& options);
// theta is [N,2,3] for a `size` of [N,C,H,W], and [N,3,4] for [N,C,D,H,W].
ValueId AffineGrid(Graph& graph, ValueId theta, const Shape& size, bool align_corners);

// Makes a [C] tensor broadcast along axis 1 of x.
ValueId PerChannel(Graph& graph, ValueId vector, ValueId x);
// Batch norm by given statistics, as in evaluation.
ValueId Normalize(Graph& graph, ValueId x, ValueId gamma, ValueId beta, ValueId mean, ValueId variance,
                  double eps);

struct BatchNormResult {
  ValueId y;
  ValueId mean;      // Over the groups, weighted by their counts.
  ValueId variance;  // Likewise, and unbiased.
};
// Normalises each of the samples' NestedShares by its own statistics.
BatchNormResult BatchNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps,
                          const Parts& groups);

}  // namespace sluice::ops
