// Operators that combine the elements along some axes.
#include <algorithm>
#include <cmath>

#include "core/ops/ops.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

using enum ScalarOp;

// From f32 or i64, to the same with `axes` of size 1.
using Reducer = ValueId (*)(const Call& call, ValueId x, const Shape& axes);

ValueId Sum(const Call& call, ValueId x, const Shape& axes) {
  return ops::Reduce(call.graph(), ops::kReduceSum, x, axes);
}

ValueId Max(const Call& call, ValueId x, const Shape& axes) {
  const ValueId max = ops::Reduce(call.graph(), ops::kReduceMax, x, axes);
  if (IsFloat(call.dtype(0)) || ElementCount(call.shape(0)) > 0) return max;
  // The maximum of nothing must survive the cast to a narrower integer.
  return call.Map({max}, [&](const Scalars& v) { return v[0].Like(Lowest(call.dtype(0))); });
}

ValueId Min(const Call& call, ValueId x, const Shape& axes) {
  const ValueId min = ops::Min(call.graph(), x, axes);
  const DType dtype = call.dtype(0);
  if (IsFloat(dtype) || ElementCount(call.shape(0)) > 0 || dtype == DType::kI64) return min;
  // Likewise.
  const double highest = dtype == DType::kBool ? 1 : dtype == DType::kU8 ? 255 : -1 - Lowest(dtype);
  return call.Map({min}, [&](const Scalars& v) { return v[0].Like(highest); });
}

ValueId Mean(const Call& call, ValueId x, const Shape& axes) { return ops::Mean(call.graph(), x, axes); }

ValueId Product(const Call& call, ValueId x, const Shape& axes) {
  return ops::Product(call.graph(), x, axes);
}

ValueId SumSquare(const Call& call, ValueId x, const Shape& axes) {
  return Sum(call, ops::Map(call.graph(), kMul, {x, x}), axes);
}

ValueId L1(const Call& call, ValueId x, const Shape& axes) {
  return Sum(call, ops::Map(call.graph(), kAbs, {x}), axes);
}

ValueId L2(const Call& call, ValueId x, const Shape& axes) {
  return call.Map({SumSquare(call, x, axes)}, [](const Scalars& v) {
    // The norm of zeros passes back zeros, as in PyTorch, where the root alone would give NaN.
    const Scalar squares = Cast(v[0], DType::kF32);
    return Select(squares == 0, squares, Apply(kSqrt, Select(squares == 0, squares.Like(1), squares)));
  });
}

ValueId LogSum(const Call& call, ValueId x, const Shape& axes) {
  return call.Map({Sum(call, x, axes)},
                  [](const Scalars& v) { return Apply(kLog, Cast(v[0], DType::kF32)); });
}

ValueId LogSumExp(const Call& call, ValueId x, const Shape& axes) {
  ValueId top = x = call.Convert(x, DType::kF32);
  for (const int64_t axis : axes) top = ops::DetachedMax(call.graph(), top, axis);
  const ValueId shift = call.Map(
      {top}, [](const Scalars& v) { return Select(Apply(kAbs, v[0]) < HUGE_VAL, v[0], v[0].Like(0)); });
  const ValueId powers = call.Map({x, shift}, [](const Scalars& v) { return Apply(kExp, v[0] - v[1]); });
  return ops::Map(call.graph(), kAdd, {LogSum(call, powers, axes), shift});
}

ValueId Widened(const Call& call) {
  return call.Convert(call.input(0), IsFloat(call.dtype(0)) ? DType::kF32 : DType::kI64);
}

ValueId DropAxes(const Call& call, ValueId reduced, const Shape& axes) {
  if (call.Int("keepdims", 1) != 0) return reduced;
  Shape shape;
  for (int64_t axis = 0; axis < call.rank(0); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(call.shape(0)[axis]);
  }
  return call.Reshape(reduced, shape);
}

template <Reducer kReducer>
Lowered Reduce(Call& call) {
  // The axes were an attribute until opset 18.
  if (call.Has("axes") && call.HasInput(1))
    return Invalid("it has axes both as an attribute and as an input");
  ASSIGN_OR_RETURN(Shape axes, call.Integers(1, "the axes"));
  ASSIGN_OR_RETURN(axes, NormalizeAxes(call.Ints("axes", axes), call.rank(0)));
  if (axes.empty() && call.Int("noop_with_empty_axes") == 0) axes = AxisRange(0, call.rank(0));
  return ValueIds{DropAxes(call, call.Convert(kReducer(call, Widened(call), axes), call.dtype(0)), axes)};
}

template <Reducer kReducer>
Lowered GlobalPool(Call& call) {
  RETURN_IF_ERROR(call.RequireChannels());
  return ValueIds{call.Convert(kReducer(call, Widened(call), AxisRange(2, call.rank(0))), call.dtype(0))};
}

template <Reducer kReducer>
Lowered ArgExtreme(Call& call) {
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis")));
  const int64_t size = call.shape(0)[axis];
  if (size == 0) return Invalid("axis ", axis, " of ", ToString(call.shape(0)), " is empty");
  const ValueId x = Widened(call);
  const ValueId index =
      ops::IndexOf(call.graph(), x, kReducer(call, x, {axis}), ops::PlacesAlong(call.graph(), x, axis), axis,
                   call.Int("select_last_index") != 0);
  return ValueIds{DropAxes(call, index, {axis})};
}

template <SoftmaxForm kForm>
ValueId Softmax(const Call& call, ValueId x, int64_t axis) {
  return call.Softmax(x, axis, kForm);
}

ValueId Hardmax(const Call& call, ValueId x, int64_t axis) {
  const ValueId places = ops::PlacesAlong(call.graph(), x, axis);
  const ValueId best = ops::IndexOf(call.graph(), x, Max(call, x, {axis}), places, axis, /*last=*/false);
  return call.Map({best, places}, [](const Scalars& v) { return Cast(v[0] == v[1], DType::kF32); });
}

// Until opset 13, a row was all the axes from the given one on.
template <ValueId (*kFunction)(const Call&, ValueId, int64_t)>
Lowered OverRows(Call& call) {
  const bool flattens = call.opset() < 13;
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis", flattens ? 1 : -1)));
  Shape shape = call.shape(0);
  if (flattens) {
    shape[axis] = ElementCount(Sizes(shape, axis, call.rank(0)));
    shape.resize(axis + 1);
  }
  return ValueIds{call.Reshape(kFunction(call, call.Reshape(call.input(0), shape), axis), call.shape(0))};
}

Lowered CumSum(Call& call) {
  ASSIGN_OR_RETURN(const Shape given, call.Integers(1, "the axis"));
  if (given.size() != 1) return Invalid("the axis ", ToString(given), " must be one number");
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(given[0]));
  return ValueIds{
      ops::CumSum(call.graph(), call.input(0), axis, call.Int("exclusive") != 0, call.Int("reverse") != 0)};
}

}  // namespace

std::vector<Operator> ReductionOperators() {
  constexpr std::string_view kArg = "axis:i keepdims:i select_last_index:i";
  constexpr std::string_view kReduce = "axes:I keepdims:i noop_with_empty_axes:i";
  return {
      {"ArgMax", "n", ArgExtreme<Max>, kArg},
      {"ArgMin", "n", ArgExtreme<Min>, kArg},
      {"CumSum", "xe", CumSum, "exclusive:i reverse:i"},
      {"GlobalAveragePool", "x", GlobalPool<Mean>},
      {"GlobalMaxPool", "x", GlobalPool<Max>},
      {"Hardmax", "n", OverRows<Hardmax>, "axis:i", 1, kWidens},
      {"LogSoftmax", "x", OverRows<Softmax<SoftmaxForm::kLogarithm>>, "axis:i", 1, kWidens},
      {"ReduceL1", "x|e", Reduce<L1>, kReduce},
      {"ReduceL2", "x|e", Reduce<L2>, kReduce},
      {"ReduceLogSum", "x|e", Reduce<LogSum>, kReduce},
      {"ReduceLogSumExp", "x|e", Reduce<LogSumExp>, kReduce},
      {"ReduceMax", "x|e", Reduce<Max>, kReduce},
      {"ReduceMean", "x|e", Reduce<Mean>, kReduce},
      {"ReduceMin", "x|e", Reduce<Min>, kReduce},
      {"ReduceProd", "x|e", Reduce<Product>, kReduce},
      {"ReduceSum", "x|e", Reduce<Sum>, kReduce},
      {"ReduceSumSquare", "x|e", Reduce<SumSquare>, kReduce},
      {"Softmax", "x", OverRows<Softmax<SoftmaxForm::kPlain>>, "axis:i", 1, kWidens},
  };
}

}  // namespace sluice::onnx
