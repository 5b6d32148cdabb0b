// The ops of job/ops.h that combine elements along axes.
#include <set>

#include "core/ops/composed.h"
#include "job/record/subject.h"

namespace sluice {
namespace {

// From f32 or i64, to the same with `axes` of size 1.
using Reducer = ValueId (*)(Graph& graph, ValueId x, const Shape& axes);

ValueId SumOver(Graph& graph, ValueId x, const Shape& axes) {
  return ops::Reduce(graph, ops::kReduceSum, x, axes);
}
ValueId MaxOver(Graph& graph, ValueId x, const Shape& axes) {
  return ops::Reduce(graph, ops::kReduceMax, x, axes);
}

DType GivenType(const Subject& x) { return x.graph.type(x.id).dtype; }
DType TotalsType(const Subject& x) { return IsFloat(GivenType(x)) ? GivenType(x) : DType::kI64; }
ValueId WideOf(const Subject& x) {
  return ops::Convert(x.graph, x.id, IsFloat(GivenType(x)) ? DType::kF32 : DType::kI64);
}

Value Reduced(Reducer reduce, const Subject& x, DType result, const Axes& given, bool keep_axes) {
  const Axes axes = x.AllOf(given);
  if (!x.graph.status().ok()) return {};
  if (std::set(axes.begin(), axes.end()).size() < axes.size())
    return x.recorder.Refuse("the axes ", ToString(given), " must be distinct axes of ", ToString(x.shape));
  const ValueId reduced = ops::Convert(x.graph, reduce(x.graph, WideOf(x), axes), result);
  return x.recorder.Wrap(keep_axes ? reduced : ops::Reshape(x.graph, reduced, x.Without(axes)));
}

// As in PyTorch, a NaN is the extreme.
Value IndexOfExtreme(Reducer reduce, const Subject& x, int64_t axis) {
  axis = x.Axis(axis);
  if (!x.graph.status().ok()) return {};
  if (x.shape[axis] == 0)
    return x.recorder.Refuse("axis ", axis, " of ", ToString(x.shape), " is empty, so it has no extreme");
  const ValueId wide = WideOf(x);
  const ValueId extreme = reduce(x.graph, wide, {axis});
  const ValueId index =
      ops::IndexOf(x.graph, wide, extreme, ops::PlacesAlong(x.graph, wide, axis), axis, /*last=*/false);
  return x.recorder.Wrap(ops::Reshape(x.graph, index, x.Without({axis})));
}

Value SoftmaxOf(const Subject& x, int64_t axis, ops::SoftmaxForm form) {
  return x.recorder.Wrap(ops::Softmax(x.graph, x.id, x.Axis(axis), form));
}

}  // namespace

Value Sum(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  return Reduced(SumOver, subject, TotalsType(subject), axes, keep_axes);
}

Value Prod(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  return Reduced(ops::Product, subject, TotalsType(subject), axes, keep_axes);
}

Value Max(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  return Reduced(MaxOver, subject, GivenType(subject), axes, keep_axes);
}

Value Min(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  return Reduced(ops::Min, subject, GivenType(subject), axes, keep_axes);
}

Value Mean(const Operand& x, const Axes& axes, bool keep_axes) {
  // The sum might overflow in 16 bits.
  const DType dtype = IsFloat(x.value.dtype()) ? x.value.dtype() : DType::kF32;
  const Value sum = Sum(SizeOf(dtype) == 2 ? Operand(Cast(x, DType::kF32), x.caller) : x, axes, keep_axes);
  const int64_t count = ElementCount(x.value.shape()) / std::max<int64_t>(ElementCount(sum.shape()), 1);
  return Cast({Operand(sum, x.caller) / static_cast<double>(count), x.caller}, dtype);
}

Value ArgMax(const Operand& x, int64_t axis) { return IndexOfExtreme(MaxOver, Subject(x), axis); }
Value ArgMin(const Operand& x, int64_t axis) { return IndexOfExtreme(ops::Min, Subject(x), axis); }

Value CumSum(const Operand& x, int64_t axis) {
  const Subject subject(x);
  const ValueId terms = ops::Convert(subject.graph, subject.id, TotalsType(subject));
  return subject.recorder.Wrap(ops::CumSum(subject.graph, terms, subject.Axis(axis)));
}

Value LogSoftmax(const Operand& x, int64_t axis) {
  return SoftmaxOf(Subject(x), axis, ops::SoftmaxForm::kLogarithm);
}
Value Softmax(const Operand& x, int64_t axis) {
  return SoftmaxOf(Subject(x), axis, ops::SoftmaxForm::kPlain);
}

}  // namespace sluice
