#include "job/ops.h"

#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

using ops::Scalars;

bool Holds(DType dtype, double number) {
  if (dtype == DType::kBool) return number == 0 || number == 1;
  return IsFloat(dtype) || (number == std::floor(number) && std::abs(number) <= 0x1p53);
}

// Numbers become constants in the formula, of the type of the last tensor from `first_typed` on.
Value Elementwise(const std::vector<Operand>& operands, const std::function<Scalar(const Scalars&)>& formula,
                  size_t first_typed = 0) {
  const auto tensor = std::ranges::find_if(operands, [](const Operand& operand) { return !operand.number; });
  Recorder& recorder = Recorder::At(tensor == operands.end() ? Value() : tensor->value, operands[0].caller);
  ValueIds inputs;
  DType number_type = DType::kF32;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].number) continue;
    inputs.push_back(recorder.Id(operands[i].value));
    if (i >= first_typed) number_type = operands[i].value.dtype();
  }
  const auto with_numbers = [&](ExprBuilder& builder, const Scalars& tensors) {
    Scalars all;
    auto next = tensors.begin();
    for (const Operand& operand : operands) {
      const double number = operand.number.value_or(0);
      if (!Holds(number_type, number)) {
        recorder.Refuse("the number ", number, " cannot be ", NameOf(number_type),
                        " like the tensor beside it; cast that to f32");
      }
      all.push_back(operand.number ? builder.Constant(number, number_type) : *next++);
    }
    return Scalars{formula(all)};
  };
  return recorder.Wrap(ops::MapMany(recorder.graph(), inputs, with_numbers)[0]);
}

Value Elementwise(ScalarOp op, const std::vector<Operand>& operands) {
  return Elementwise(operands, [op](const Scalars& x) { return x[0].builder->Apply(op, x); });
}

// The first operand of an op that is not elementwise.
struct Subject {
  explicit Subject(const Operand& operand)
      : recorder(Recorder::At(operand.value, operand.caller)),
        graph(recorder.graph()),
        id(operand.number ? ops::Fill(graph, {}, DType::kF32, *operand.number) : recorder.Id(operand.value)),
        shape(graph.shape(id)) {}

  // Counted from the front. After an error, 0.
  int64_t Axis(int64_t axis) const {
    const int64_t rank = std::ssize(shape);
    if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
    recorder.Refuse("a tensor of shape ", ToString(shape), " has no axis ", axis);
    return 0;
  }

  // No axes means all.
  Axes AllOf(Axes axes) const {
    for (int64_t& axis : axes) axis = Axis(axis);
    return axes.empty() ? Layout().Order(shape.size()) : axes;
  }

  Shape Without(const Axes& axes) const {
    Shape kept;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (std::ranges::count(axes, axis) == 0) kept.push_back(shape[axis]);
    }
    return kept;
  }

  Recorder& recorder;
  Graph& graph;
  ValueId id;
  Shape shape;
};

Value Reduce(const OpDef& op, const Subject& x, ValueId values, const Axes& given, bool keep_axes) {
  const Axes axes = x.AllOf(given);
  const ValueId reduced = ops::Reduce(x.graph, op, values, axes);
  return x.recorder.Wrap(keep_axes ? reduced : ops::Reshape(x.graph, reduced, x.Without(axes)));
}

}  // namespace

Value operator+(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kAdd, {a, b}); }
Value operator-(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kSub, {a, b}); }
Value operator*(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kMul, {a, b}); }
Value operator-(const Operand& a) { return Elementwise(ScalarOp::kNeg, {a}); }
Value Maximum(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kMax, {a, b}); }
Value Minimum(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kMin, {a, b}); }
Value Pow(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kPow, {a, b}); }
Value Less(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kLess, {a, b}); }
Value LessEqual(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kLessEqual, {a, b}); }
Value Equal(const Operand& a, const Operand& b) { return Elementwise(ScalarOp::kEqual, {a, b}); }
Value Abs(const Operand& x) { return Elementwise(ScalarOp::kAbs, {x}); }
Value Floor(const Operand& x) { return Elementwise(ScalarOp::kFloor, {x}); }
Value Expm1(const Operand& x) { return Elementwise(ScalarOp::kExpm1, {x}); }
Value Erf(const Operand& x) { return Elementwise(ScalarOp::kErf, {x}); }
Value Exp(const Operand& x) { return Elementwise(ScalarOp::kExp, {x}); }
Value Log(const Operand& x) { return Elementwise(ScalarOp::kLog, {x}); }
Value Sqrt(const Operand& x) { return Elementwise(ScalarOp::kSqrt, {x}); }
Value Sin(const Operand& x) { return Elementwise(ScalarOp::kSin, {x}); }
Value Cos(const Operand& x) { return Elementwise(ScalarOp::kCos, {x}); }
Value Tanh(const Operand& x) { return Elementwise(ScalarOp::kTanh, {x}); }
Value Relu(const Operand& x) { return Elementwise(ScalarOp::kRelu, {x}); }

Value SquaredRelu(const Operand& x) {
  return Elementwise({x}, [](const Scalars& v) { return ops::SquaredRelu(v[0]); });
}

Value operator/(const Operand& a, const Operand& b) {
  return Elementwise({a, b}, [](const Scalars& x) {
    const auto real = [](Scalar value) { return IsFloat(value.dtype()) ? value : Cast(value, DType::kF32); };
    return real(x[0]) / real(x[1]);
  });
}

Value Sigmoid(const Operand& x) {
  return Elementwise({x}, [](const Scalars& v) { return ops::Logistic(v[0]); });
}

Value Where(const Operand& condition, const Operand& yes, const Operand& no) {
  return Elementwise({condition, yes, no}, [](const Scalars& x) { return Select(x[0], x[1], x[2]); }, 1);
}

Value Cast(const Operand& x, DType dtype) {
  return Elementwise({x}, [dtype](const Scalars& v) { return Cast(v[0], dtype); });
}

Value Sum(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  const DType given = subject.graph.type(subject.id).dtype;
  const DType dtype = IsFloat(given) ? given : DType::kI64;
  return Reduce(ops::kReduceSum, subject, ops::Convert(subject.graph, subject.id, dtype), axes, keep_axes);
}

Value Mean(const Operand& x, const Axes& axes, bool keep_axes) {
  // The sum might overflow in 16 bits.
  const DType dtype = IsFloat(x.value.dtype()) ? x.value.dtype() : DType::kF32;
  const Value sum = Sum(SizeOf(dtype) == 2 ? Operand(Cast(x, DType::kF32), x.caller) : x, axes, keep_axes);
  const int64_t count = ElementCount(x.value.shape()) / std::max<int64_t>(ElementCount(sum.shape()), 1);
  return Cast({Operand(sum, x.caller) / static_cast<double>(count), x.caller}, dtype);
}

Value Max(const Operand& x, const Axes& axes, bool keep_axes) {
  const Subject subject(x);
  return Reduce(ops::kReduceMax, subject, subject.id, axes, keep_axes);
}

Value ArgMax(const Operand& x, int64_t axis) {
  const Subject subject(x);
  Graph& graph = subject.graph;
  axis = subject.Axis(axis);
  if (!graph.status().ok()) return {};
  Shape line(subject.shape.size() - axis, 1);
  line[0] = subject.shape[axis];
  // The first index is the greatest of the negated ones. As in PyTorch, a NaN is the maximum.
  const ValueId negated =
      ops::Map(graph, {subject.id, ops::DetachedMax(graph, subject.id, axis), ops::Iota(graph, line, 0)},
               [&](const Scalars& v) {
                 return Select(v[0] == v[1], -v[2],
                               Select(v[0] == v[0], v[2].Like(-static_cast<double>(line[0])), -v[2]));
               });
  return -Operand(Reduce(ops::kReduceMax, subject, negated, {axis}, false), x.caller);
}

Value LogSoftmax(const Operand& x, int64_t axis) {
  const Subject subject(x);
  Graph& graph = subject.graph;
  axis = subject.Axis(axis);
  const ValueId shifted =
      ops::Map(graph, ScalarOp::kSub, {subject.id, ops::DetachedMax(graph, subject.id, axis)});
  const ValueId total =
      ops::Reduce(graph, ops::kReduceSum, ops::Map(graph, ScalarOp::kExp, {shifted}), {axis});
  return subject.recorder.Wrap(
      ops::Map(graph, ScalarOp::kSub, {shifted, ops::Map(graph, ScalarOp::kLog, {total})}));
}

Value Softmax(const Operand& x, int64_t axis) { return Exp({LogSoftmax(x, axis), x.caller}); }

Value Reshape(const Operand& x, Shape shape) {
  const Subject subject(x);
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    int64_t left = ElementCount(subject.shape);
    for (auto size = shape.begin(); size != shape.end(); ++size) {
      if (size == open) continue;
      if (*size < 1 || left % *size != 0) {
        return subject.recorder.Refuse("Reshape of ", ToString(subject.shape), " to ", ToString(shape),
                                       ": no one size for the -1 fits");
      }
      left /= *size;
    }
    *open = left;
  }
  return subject.recorder.Wrap(ops::Reshape(subject.graph, subject.id, shape));
}

Value Flatten(const Operand& x) {
  const Subject subject(x);
  const int64_t rest = ElementCount(subject.Without({subject.Axis(0)}));
  return Reshape(x, {x.value.dim(0), rest});
}

Value Transpose(const Operand& x, const Axes& order) {
  const Subject subject(x);
  Axes axes = order;
  for (int64_t& axis : axes) axis = subject.Axis(axis);
  return subject.recorder.Wrap(ops::Transpose(subject.graph, subject.id, axes));
}

Value Slice(const Operand& x, int64_t axis, int64_t begin, int64_t end) {
  const Subject subject(x);
  axis = subject.Axis(axis);
  if (!subject.graph.status().ok()) return {};
  if (begin < 0 || end < begin || end > subject.shape[axis]) {
    return subject.recorder.Refuse("Slice [", begin, ", ", end, ") is not within axis ", axis, " of ",
                                   ToString(subject.shape));
  }
  Shape starts(subject.shape.size(), 0);
  Shape shape = subject.shape;
  starts[axis] = begin;
  shape[axis] = end - begin;
  return subject.recorder.Wrap(ops::Slice(subject.graph, subject.id, starts, shape));
}

Value Concat(const std::vector<Value>& parts, int64_t axis, Caller caller) {
  if (parts.empty()) return Recorder::At(Value(), caller).Refuse("Concat needs at least one tensor");
  const Subject first({parts[0], caller});
  ValueIds ids;
  for (const Value part : parts) ids.push_back(first.recorder.Id(part));
  return first.recorder.Wrap(ops::Concat(first.graph, ids, first.Axis(axis)));
}

Value Gather(const Operand& x, Value indices, int64_t axis) {
  const Subject subject(x);
  axis = subject.Axis(axis);
  const ValueId id = subject.recorder.Id(indices);
  if (!subject.graph.status().ok()) return {};
  subject.recorder.RequireIndices(id, subject.shape[axis]);
  return subject.recorder.Wrap(ops::Gather(subject.graph, subject.id, id, axis));
}

Value MatMul(const Operand& a, const Operand& b) {
  const Subject right(b);
  const Subject left(a);
  return left.recorder.Wrap(ops::BroadcastMatMul(left.graph, left.id, right.id));
}

}  // namespace sluice
