// The ops of job/ops.h that work element by element.
#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "job/ops.h"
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

Value Silu(const Operand& x) {
  return Elementwise({x}, [](const Scalars& v) { return v[0] * ops::Logistic(v[0]); });
}

Value Where(const Operand& condition, const Operand& yes, const Operand& no) {
  return Elementwise({condition, yes, no}, [](const Scalars& x) { return Select(x[0], x[1], x[2]); }, 1);
}

Value Cast(const Operand& x, DType dtype) {
  return Elementwise({x}, [dtype](const Scalars& v) { return Cast(v[0], dtype); });
}

}  // namespace sluice
