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

// x, through which no gradient flows.
Value Detach(const Operand& x);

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
Value Silu(const Operand& x);
Value Relu(const Operand& x);
// The compiler also recognises it when written as Relu and then a square.
Value SquaredRelu(const Operand& x);

// A negative axis counts from the end. No axes means all of them.
using Axes = std::vector<int64_t>;
Value Sum(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Mean(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Max(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Min(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
Value Prod(const Operand& x, const Axes& axes = {}, bool keep_axes = false);
// The i64 index of the first maximum, or minimum.
Value ArgMax(const Operand& x, int64_t axis);
Value ArgMin(const Operand& x, int64_t axis);
// Running sums. Integers and bools give i64.
Value CumSum(const Operand& x, int64_t axis);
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
// Joins tensors of one shape along a new axis.
Value Stack(const std::vector<Value>& parts, int64_t axis, Caller caller = Caller::current());
Value BroadcastTo(const Operand& x, const Shape& shape);

// Lengthens one axis at both ends: with `value`, or as the mode of that name in PyTorch does.
enum class PadMode : uint8_t { kConstant, kReplicate, kReflect, kCircular };
Value Pad(const Operand& x, int64_t axis, int64_t before, int64_t after, PadMode mode = PadMode::kConstant,
          double value = 0);

// The matrices in the last two axes, with zeros above, or below, a diagonal.
Value Tril(const Operand& x, int64_t diagonal = 0);
Value Triu(const Operand& x, int64_t diagonal = 0);

// The i64 vector 0, 1, ..., count - 1.
Value Arange(int64_t count, Caller caller = Caller::current());

// New numbers for each call and each step, in evaluation too. As with dropout, they depend on the seed, the
// scope and the step, and not on the ranks. f32 on [0, 1); f32 of mean 0 and deviation 1; i64 from 0 to
// `count` - 1, which is at most 2^24.
Value RandomUniform(const Scope& scope, const Shape& shape);
Value RandomNormal(const Scope& scope, const Shape& shape);
Value RandomIntegers(const Scope& scope, const Shape& shape, int64_t count);

// x with `axis` replaced by the axes of the integer `indices`, of which a negative one counts from the end.
// One that is out of range is an error: before the step if it is an input, and otherwise of the step.
Value Gather(const Operand& x, Value indices, int64_t axis);
// The reverse, as index_copy and index_reduce: x with `updates`, which have the shape of Gather's result, put
// into the slices that the indices name, in the indices' order.
enum class ScatterMode : uint8_t { kReplace, kAdd, kMultiply, kMax, kMin };
Value Scatter(const Operand& x, Value indices, Value updates, int64_t axis,
              ScatterMode mode = ScatterMode::kReplace);

// As torch.matmul: the axes before the last two broadcast.
Value MatMul(const Operand& a, const Operand& b);

}  // namespace sluice
