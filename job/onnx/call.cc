#include "job/onnx/call.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/ops/ops.h"

namespace sluice::onnx {
namespace {

// Lists that decide shapes are short; constant indices beyond the second limit go unchecked.
constexpr int64_t kMaxEvaluated = 1 << 16;
constexpr int64_t kMaxCheckedIndices = 1 << 22;

absl::StatusOr<Tensor> ValuesOf(ImportState& state, ValueId value, std::string_view what) {
  if (state.sequences.contains(value)) return Invalid(what, " must be a tensor");
  if (const auto found = state.known.find(value); found != state.known.end()) return found->second;
  const std::optional<Tensor> tensor = state.recorder.Evaluate(value, what);
  if (!tensor) return state.recorder.graph().status();
  return state.known[value] = *tensor;
}

}  // namespace

ValueId ImportState::Constant(const Tensor& tensor) {
  const ValueId value = recorder.graph().AddConstant(tensor);
  known[value] = tensor;
  from_constants.insert(value);
  return value;
}

template <typename T>
T Call::Get(std::string_view attribute, const T& fallback) const {
  const auto found = node_.attributes.find(attribute);
  return found == node_.attributes.end() ? fallback : std::get<T>(found->second);
}

int64_t Call::Int(std::string_view attribute, int64_t fallback) const { return Get(attribute, fallback); }
double Call::Float(std::string_view attribute, double fallback) const { return Get(attribute, fallback); }
Shape Call::Ints(std::string_view attribute, const Shape& fallback) const { return Get(attribute, fallback); }
Tensor Call::TensorOf(std::string_view attribute, const Tensor& fallback) const {
  return Get(attribute, fallback);
}

DType Call::Type(std::string_view attribute, DType fallback) const {
  return Has(attribute) ? ComputedType(*StoredType(Int(attribute))) : fallback;
}

std::string_view Call::Text(std::string_view attribute) const {
  if (const auto found = node_.attributes.find(attribute); found != node_.attributes.end())
    return std::get<std::string>(found->second);
  const std::string_view choices = node_.op->KindOf(attribute).substr(1);
  return choices.substr(0, choices.find('|'));
}

const Tensor* Call::Known(ValueId value) const {
  const auto found = state_.known.find(value);
  return found == state_.known.end() ? nullptr : &found->second;
}

absl::StatusOr<Tensor> Call::Evaluate(size_t i, std::string_view what) const {
  if (!HasInput(i)) return Tensor(DType::kI64, {0});
  if (ElementCount(shape(i)) > kMaxEvaluated)
    return Invalid(what, " ", ToString(shape(i)), " may have at most ", kMaxEvaluated, " elements");
  return Values(i, what);
}

absl::StatusOr<Tensor> Call::Values(size_t i, std::string_view what) const {
  return ValuesOf(state_, input(i), what);
}

absl::StatusOr<Shape> Call::Integers(size_t i, std::string_view what) const {
  ASSIGN_OR_RETURN(const Tensor tensor, Evaluate(i, what));
  if (IsFloat(tensor.dtype())) return Invalid(what, " must be integers, not ", NameOf(tensor.dtype()));
  const Tensor wide = tensor.Cast(DType::kI64);
  return Shape(wide.values<int64_t>().begin(), wide.values<int64_t>().end());
}

absl::StatusOr<double> Call::Number(size_t i, std::string_view what, double fallback) const {
  if (!HasInput(i)) return fallback;
  ASSIGN_OR_RETURN(const Tensor tensor, Evaluate(i, what));
  if (tensor.size() != 1) return Invalid(what, " must be one number, not ", ToString(tensor.shape()));
  return tensor.At(0);
}

absl::StatusOr<bool> Call::Holds(ValueId condition) const {
  if (graph().type(condition).dtype != DType::kBool || graph().type(condition).size() != 1)
    return Invalid("the condition is ", ToString(graph().type(condition)), ", but must be one bool");
  ASSIGN_OR_RETURN(const Tensor tensor, ValuesOf(state_, condition, "the condition"));
  return tensor.At(0) != 0;
}

absl::Status Call::CheckIndices(size_t i, const Shape& sizes) const {
  if (dtype(i) != DType::kI64 && dtype(i) != DType::kI32)
    return Invalid("the indices are ", NameOf(dtype(i)), ", but must be i64 or i32");
  if (!state_.interprets &&
      (!state_.from_constants.contains(input(i)) || ElementCount(shape(i)) > kMaxCheckedIndices)) {
    const bool alike = std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
    for (int64_t column = 0; column < (alike ? 1 : std::ssize(sizes)); ++column)
      recorder().RequireIndices(alike ? input(i) : ops::Part(graph(), input(i), rank(i) - 1, column, 1),
                                sizes[column]);
  } else {
    ASSIGN_OR_RETURN(const Tensor given, ValuesOf(state_, input(i), "the indices"));
    const Tensor wide = given.Cast(DType::kI64);
    size_t column = 0;
    for (const int64_t index : wide.values<int64_t>()) {
      const int64_t size = sizes[column++ % sizes.size()];
      if (index < -size || index >= size)
        return Invalid("the index ", index, " is out of range for an axis of size ", size);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Call::Axis(int64_t axis) const {
  if (axis < -rank(0) || axis >= rank(0))
    return Invalid("the input ", ToString(shape(0)), " has no axis ", axis);
  return axis < 0 ? axis + rank(0) : axis;
}

absl::Status Call::RequireChannels() const {
  return rank(0) >= 2 ? absl::OkStatus() : Invalid("the input ", ToString(shape(0)), " must be [N,C,...]");
}

bool Call::IsFrozen(size_t i) const {
  const Origin own = std::exchange(graph().origin, state_.origin);
  const bool frozen = recorder().Freezes(node_.inputs[i]);
  graph().origin = own;
  return frozen;
}

void Call::AssignStatistic(size_t i, ValueId value) const {
  const Origin own = std::exchange(graph().origin, state_.origin);
  recorder().Assign(node_.inputs[i], recorder().Wrap(value));
  graph().origin = own;
}

ValueId Call::Map(const ValueIds& operands, const std::function<Scalar(const Scalars&)>& formula) const {
  return ops::Map(graph(), operands, [&](Scalars x) {
    for (size_t i = 0; i < x.size(); ++i) {
      const Tensor* tensor = Known(operands[i]);
      if (tensor == nullptr || tensor->size() != 1) continue;
      // A formula holds its constants as doubles.
      if (IsFloat(tensor->dtype()) || std::abs(tensor->At(0)) < 0x1p53) x[i] = x[i].Like(tensor->At(0));
    }
    return formula(x);
  });
}

ValueId Call::Convert(ValueId value, DType dtype) const {
  if (graph().type(value).dtype == dtype) return value;
  if (const Tensor* tensor = Known(value); tensor != nullptr && tensor->size() == 1)
    return Constant(tensor->Cast(dtype));
  return ops::Convert(graph(), value, dtype);
}

ValueId Call::Softmax(ValueId x, int64_t axis, SoftmaxForm form) const {
  const ValueId result = ops::Softmax(graph(), x, axis, form);
  if (form != SoftmaxForm::kLogarithm && axis == graph().type(x).rank() - 1)
    state_.softmax_sources[result] = {x, form};
  return result;
}

SoftmaxSource Call::SourceOfSoftmax(ValueId value) const {
  const auto found = state_.softmax_sources.find(value);
  return found == state_.softmax_sources.end() ? SoftmaxSource() : found->second;
}

ValueId Call::NewSequence(ValueIds elements) const {
  const ValueId handle = graph().NewValue({});
  state_.sequences[handle] = std::move(elements);
  return handle;
}

ValueId Call::Positions(int64_t count, const std::function<Scalar(Scalar)>& formula) const {
  return Map({ops::Iota(graph(), {count}, 0)}, [&](const Scalars& x) { return formula(x[0]); });
}

ValueId Call::PadWith(ValueId x, const Shape& starts, const Shape& shape, ValueId fill) const {
  const bool zero = fill != kNoValue && Known(fill) != nullptr && Known(fill)->At(0) == 0;
  return ops::PadWith(graph(), x, starts, shape, zero ? kNoValue : fill);
}

absl::StatusOr<Shape> NormalizeAxes(Shape axes, int64_t rank) {
  const Shape given = axes;
  std::set<int64_t> seen;
  for (int64_t& axis : axes) {
    if (axis < 0) axis += rank;
    if (axis < 0 || axis >= rank || !seen.insert(axis).second)
      return Invalid("the axes ", ToString(given), " must be distinct axes of a tensor of rank ", rank);
  }
  return axes;
}

Shape Sizes(const Shape& shape, int64_t from, int64_t to) {
  return {shape.begin() + from, shape.begin() + to};
}

Shape Along(int64_t axis, int64_t rank, int64_t size) {
  Shape shape(rank - axis, 1);
  shape[0] = size;
  return shape;
}

Scalar Round(Scalar x) {
  const Scalar below = Apply(ScalarOp::kFloor, x);
  const Scalar odd = Apply(ScalarOp::kAbs, Apply(ScalarOp::kRem, below, x.Like(2)));
  return Select(x - below == 0.5, below + odd, Select(0.5 < x - below, below + 1, below));
}

Scalar IsNaN(Scalar x) { return (x == x) == 0; }

double Lowest(DType dtype) {
  if (IsFloat(dtype)) return -std::numeric_limits<double>::infinity();
  return dtype == DType::kI64 ? -0x1p63 : dtype == DType::kI32 ? -0x1p31 : 0;
}

}  // namespace sluice::onnx
