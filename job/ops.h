// Tensor operations for models. They mean what PyTorch's do, and all have gradients where that has sense.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "job/scope.h"

namespace sluice {

// A Value, or a number that takes the type of the Value beside it. Operands broadcast as in NumPy; their
// element types must agree.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor): conversions are how operators learn their caller.
  Operand(Value value, Caller caller = Caller::current()) : value(value), caller(caller) {}
  Operand(double number, Caller caller = Caller::current()) : number(number), caller(caller) {}
  // NOLINTEND(google-explicit-constructor)
  Value value;
  std::optional<double> number;
  Caller caller;
};

Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
// Gives f32 for integers too.
Value operator/(const Operand& a, const Operand& b);
Value operator-(const Operand& a);
Value Maximum(const Operand& a, const Operand& b);
Value Minimum(const Operand& a, const Operand& b);
Value Pow(const Operand& a, const Operand& b);

// These three give bool.
Value Less(const Operand& a, const Operand& b);
Value LessEqual(const Operand& a, const Operand& b);
Value Equal(const Operand& a, const Operand& b);
Value Where(const Operand& condition, const Operand& yes, const Operand& no);
Value Cast(const Operand& x, DType dtype);

Value Abs(const Operand& x);
Value Floor(const Operand& x);
Value Exp(const Operand& x);
Value Expm1(const Operand& x);
Value Log(const Operand& x);
Value Sqrt(const Operand& x);
Value Sin(const Operand& x);
Value Cos(const Operand& x);
Value Tanh(const Operand& x);
Value Erf(const Operand& x);
Value Sigmoid(const Operand& x);
Value Relu(const Operand& x);
// The compiler also recognises it when written as Relu and then a square.
Value SquaredRelu(const Operand& x);

// A negative axis counts from the end. No axes means all of them.
using Axes = std::vector<int64_t>;
Value Sum(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Mean(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Max(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
// The i64 index of the first maximum.
Value ArgMax(const Operand& x, int64_t axis);
Value LogSoftmax(const Operand& x, int64_t axis);
Value Softmax(const Operand& x, int64_t axis);

// One size may be -1, for what is left.
Value Reshape(const Operand& x, Shape shape);
// [N,...] -> [N,rest]
Value Flatten(const Operand& x);
Value Transpose(const Operand& x, const Axes& order);
// Elements [begin, end) of one axis.
Value Slice(const Operand& x, int64_t axis, int64_t begin, int64_t end);
Value Concat(const std::vector<Value>& parts, int64_t axis, Caller caller = Caller::current());
// x with `axis` replaced by the axes of the integer `indices`, of which a negative one counts from the end.
// One that is out of range is an error: before the step if it is an input, and otherwise of the step.
Value Gather(const Operand& x, Value indices, int64_t axis);

// As torch.matmul: the axes before the last two broadcast.
Value MatMul(const Operand& a, const Operand& b);

}  // namespace sluice
