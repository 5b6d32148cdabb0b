// Operators that are a formula over their inputs' elements.
#include <cmath>
#include <limits>

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

using enum ScalarOp;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <Scalar (*kFormula)(const Call&, const Scalars&)>
Lowered Formula(Call& call) {
  return ValueIds{call.Map(call.inputs(), [&](const Scalars& x) { return kFormula(call, x); })};
}

template <ScalarOp kOp>
Scalar Plain(const Call& /*call*/, const Scalars& x) {
  return x[0].builder->Apply(kOp, x);
}

template <ScalarOp kOp>
Scalar Swapped(const Call& /*call*/, const Scalars& x) {
  return Apply(kOp, x[1], x[0]);
}

template <ScalarOp kOp>
Scalar Folded(const Call& /*call*/, const Scalars& x) {
  Scalar result = x[0];
  for (size_t i = 1; i < x.size(); ++i) result = Apply(kOp, result, x[i]);
  return result;
}

Scalar Mean(const Call& call, const Scalars& x) {
  return Folded<kAdd>(call, x) / static_cast<double>(x.size());
}
Scalar Ceil(const Call& /*call*/, const Scalars& x) { return -Apply(kFloor, -x[0]); }
Scalar Rounded(const Call& /*call*/, const Scalars& x) { return Round(x[0]); }
Scalar Reciprocal(const Call& /*call*/, const Scalars& x) { return 1 / x[0]; }
Scalar Tan(const Call& /*call*/, const Scalars& x) { return Apply(kSin, x[0]) / Apply(kCos, x[0]); }

Scalar Asin(const Call& /*call*/, const Scalars& x) {
  return Apply(kAtan, x[0] / Apply(kSqrt, (1 - x[0]) * (1 + x[0])));
}
Scalar Acos(const Call& /*call*/, const Scalars& x) {
  return 2 * Apply(kAtan, Apply(kSqrt, (1 - x[0]) / (1 + x[0])));
}
Scalar Sinh(const Call& /*call*/, const Scalars& x) {
  return 0.5 * (Apply(kExpm1, x[0]) - Apply(kExpm1, -x[0]));
}
Scalar Cosh(const Call& /*call*/, const Scalars& x) { return 0.5 * (Apply(kExp, x[0]) + Apply(kExp, -x[0])); }
Scalar Atanh(const Call& /*call*/, const Scalars& x) {
  return 0.5 * (Apply(kLog1p, x[0]) - Apply(kLog1p, -x[0]));
}

Scalar Acosh(const Call& /*call*/, const Scalars& x) {
  return Apply(kLog1p, x[0] - 1 + Apply(kSqrt, x[0] - 1) * Apply(kSqrt, x[0] + 1));
}

Scalar Asinh(const Call& /*call*/, const Scalars& x) {
  const Scalar size = Select(x[0] < 0, -x[0], x[0]);
  const Scalar held = Apply(kMin, size, size.Like(1e9));  // Its square must not overflow.
  const Scalar result = Apply(kLog1p, size * (1 + held / (1 + Apply(kSqrt, 1 + held * held))));
  return Select(x[0] < 0, -result, result);
}

Scalar Where(const Call& /*call*/, const Scalars& x) { return Select(x[0], x[1], x[2]); }
Scalar Not(const Call& /*call*/, const Scalars& x) { return x[0] == 0; }
Scalar And(const Call& /*call*/, const Scalars& x) { return Select(x[0], x[1], x[0]); }
Scalar Or(const Call& /*call*/, const Scalars& x) { return Select(x[0], x[0], x[1]); }
Scalar Xor(const Call& /*call*/, const Scalars& x) { return (x[0] == x[1]) == 0; }
Scalar TestNaN(const Call& /*call*/, const Scalars& x) { return IsNaN(x[0]); }

Scalar IsInf(const Call& call, const Scalars& x) {
  const Scalar value = Cast(x[0], DType::kF32);
  const auto detect = [&](std::string_view attribute) {
    return value.builder->Constant(call.Int(attribute, 1) != 0 ? 1 : 0, DType::kBool);
  };
  const Scalar positive = value == kInfinity;
  const Scalar negative = value == -kInfinity;
  return Select(positive, detect("detect_positive"), Select(negative, detect("detect_negative"), negative));
}

Scalar Sign(const Call& /*call*/, const Scalars& x) {
  const Scalar one = x[0].Like(1);
  return Select(0 < x[0], one, Select(x[0] < 0, -one, Select(x[0] == 0, x[0].Like(0), x[0])));
}

Scalar Mod(const Call& call, const Scalars& x) {
  const Scalar rest = Apply(kRem, x[0], x[1]);
  if (call.Int("fmod") != 0) return rest;
  return Select(rest == 0, rest, Select((rest < 0) == (x[1] < 0), rest, rest + x[1]));
}

// A value at a bound gets no gradient, as in ReLU6. NaN stays NaN.
Scalar AtLeast(Scalar x, Scalar low) { return Select(x <= low, low, x); }
Scalar AtMost(Scalar x, Scalar high) { return Select(high <= x, high, x); }
Scalar UnitRange(Scalar x) { return AtMost(AtLeast(x, x.Like(0)), x.Like(1)); }

Scalar Clip(const Call& call, const Scalars& x) {
  // They were attributes once, of one type.
  const auto bound = [&](size_t i) { return call.opset() < 11 ? Cast(x[i], x[0].dtype()) : x[i]; };
  const Scalar raised = call.HasInput(1) ? AtLeast(x[0], bound(1)) : x[0];
  return call.HasInput(2) ? AtMost(raised, bound(2)) : raised;
}

Scalar Relu(const Call& /*call*/, const Scalars& x) {
  return IsFloat(x[0].dtype()) ? Apply(kRelu, x[0]) : AtLeast(x[0], x[0].Like(0));
}

Scalar LeakyRelu(const Call& call, const Scalars& x) {
  return Select(0 < x[0], x[0], x[0] * call.Float("alpha", 0.01));
}

Scalar PRelu(const Call& /*call*/, const Scalars& x) { return Select(0 < x[0], x[0], x[0] * x[1]); }

Scalar ExponentialLinear(Scalar x, double alpha) {
  return Select(0 < x, x, alpha * Apply(kExpm1, Select(0 < x, x.Like(0), x)));
}

Scalar Elu(const Call& call, const Scalars& x) { return ExponentialLinear(x[0], call.Float("alpha", 1)); }

Scalar Selu(const Call& call, const Scalars& x) {
  return call.Float("gamma", 1.05070102) * ExponentialLinear(x[0], call.Float("alpha", 1.67326319));
}

Scalar Celu(const Call& call, const Scalars& x) {
  return call.Float("alpha", 1) * ExponentialLinear(x[0] / call.Float("alpha", 1), 1);
}

Scalar ThresholdedRelu(const Call& call, const Scalars& x) {
  return Select(call.Float("alpha", 1) < x[0], x[0], x[0].Like(0));
}

Scalar Shrink(const Call& call, const Scalars& x) {
  const Scalar value = Cast(x[0], DType::kF32);
  const double limit = call.Float("lambd", 0.5);
  const double bias = call.Float("bias");
  return Cast(Select(value < -limit, value + bias, Select(limit < value, value - bias, value.Like(0))),
              x[0].dtype());
}

Scalar Softsign(const Call& /*call*/, const Scalars& x) { return x[0] / (1 + Apply(kAbs, x[0])); }
Scalar Sigmoid(const Call& /*call*/, const Scalars& x) { return ops::Logistic(x[0]); }
Scalar Swish(const Call& call, const Scalars& x) {
  return x[0] * ops::Logistic(x[0] * call.Float("alpha", 1));
}

Scalar Softplus(const Call& /*call*/, const Scalars& x) {
  // log(1 + d) loses a small d, for which the series is exact enough.
  const Scalar d = Apply(kExp, Select(x[0] < 0, x[0], -x[0]));
  return Select(x[0] < 0, x[0].Like(0), x[0]) + Select(d < 1e-3, d * (1 - 0.5 * d), Apply(kLog, 1 + d));
}

Scalar Mish(const Call& call, const Scalars& x) { return x[0] * Apply(kTanh, Softplus(call, x)); }

Scalar HardSigmoid(const Call& call, const Scalars& x) {
  return UnitRange(x[0] * call.Float("alpha", 0.2) + call.Float("beta", 0.5));
}

Scalar HardSwish(const Call& /*call*/, const Scalars& x) { return x[0] * UnitRange(x[0] * (1.0 / 6) + 0.5); }

Scalar Gelu(const Call& call, const Scalars& x) {
  return ops::Gelu(x[0], call.Text("approximate") != "none");
}

// Exact, by repeated squaring of i64.
Scalar WholePower(Scalar base, Scalar exponent) {
  constexpr int kBits = 6;
  const Scalar one = base.Like(1);
  const auto parity = [&](Scalar n) { return Apply(kRem, n, n.Like(2)); };
  // Only the powers of -1, 0 and 1 fit beyond these bits, and they go by the exponent's parity.
  Scalar rest = Apply(kAbs, exponent);
  rest = Apply(kMin, rest, parity(rest) + ((1 << kBits) - 2));
  Scalar result = one;
  for (int bit = 0; bit < kBits; ++bit) {
    result = result * Select(parity(rest) == 1, base, one);
    rest = rest / 2;
    base = Select(rest == 0, one, base);
    base = base * base;
  }
  return Select(exponent < 0, one / result, result);
}

Scalar Pow(const Call& call, const Scalars& x) {
  const DType dtype = x[0].dtype();
  const Scalar real = Cast(Apply(kPow, Cast(x[0], DType::kF32), Cast(x[1], DType::kF32)), dtype);
  if (!IsFloat(dtype)) {
    const Scalar exponent = Cast(x[1], DType::kI64);
    const Scalar whole = Cast(WholePower(Cast(x[0], DType::kI64), exponent), dtype);
    return IsFloat(x[1].dtype()) ? Select(Apply(kFloor, x[1]) == x[1], whole, real) : whole;
  }
  const Tensor* known = call.Known(call.input(1));
  const double exponent = known != nullptr && known->size() == 1 ? known->At(0) : 0;
  if (exponent == 2) return x[0] * x[0];
  if (exponent == 3) return x[0] * x[0] * x[0];
  if (exponent == 0.5) return Apply(kSqrt, x[0]);
  return exponent == 1 ? x[0] : real;
}

Lowered CastTo(Call& call) { return ValueIds{call.Convert(call.input(0), call.Type("to", call.dtype(0)))}; }
Lowered CastLike(Call& call) { return ValueIds{call.Convert(call.input(0), call.dtype(1))}; }

}  // namespace

std::vector<Operator> ElementwiseOperators() {
  return {
      {"Abs", "x", Formula<Plain<kAbs>>},
      {"Acos", "x", Formula<Acos>},
      {"Acosh", "x", Formula<Acosh>},
      {"Add", "xx", Formula<Plain<kAdd>>},
      {"And", "nn", Formula<And>},
      {"Asin", "x", Formula<Asin>},
      {"Asinh", "x", Formula<Asinh>},
      {"Atan", "x", Formula<Plain<kAtan>>},
      {"Atanh", "x", Formula<Atanh>},
      // The further attributes of both casts concern 8-bit floats alone.
      {"Cast", "x", CastTo, "to:!e saturate:i round_mode=up|down|nearest"},
      {"CastLike", "xt", CastLike, "saturate:i round_mode=up|down|nearest"},
      {"Ceil", "n", Formula<Ceil>},
      {"Celu", "x", Formula<Celu>, "alpha:f"},
      {"Clip", "x|bb", Formula<Clip>},
      {"Cos", "x", Formula<Plain<kCos>>},
      {"Cosh", "x", Formula<Cosh>},
      {"Div", "xx", Formula<Plain<kDiv>>},
      {"Elu", "x", Formula<Elu>, "alpha:f"},
      {"Equal", "nn", Formula<Plain<kEqual>>},
      {"Erf", "x", Formula<Plain<kErf>>},
      {"Exp", "x", Formula<Plain<kExp>>},
      {"Floor", "n", Formula<Plain<kFloor>>},
      {"Gelu", "x", Formula<Gelu>, "approximate=none|tanh"},
      {"Greater", "nn", Formula<Swapped<kLess>>},
      {"GreaterOrEqual", "nn", Formula<Swapped<kLessEqual>>},
      {"HardSigmoid", "x", Formula<HardSigmoid>, "alpha:f beta:f"},
      {"HardSwish", "x", Formula<HardSwish>},
      {"IsInf", "n", Formula<IsInf>, "detect_negative:i detect_positive:i"},
      {"IsNaN", "n", Formula<TestNaN>},
      {"LeakyRelu", "x", Formula<LeakyRelu>, "alpha:f"},
      {"Less", "nn", Formula<Plain<kLess>>},
      {"LessOrEqual", "nn", Formula<Plain<kLessEqual>>},
      {"Log", "x", Formula<Plain<kLog>>},
      {"Max", "x*", Formula<Folded<kMax>>},
      {"Mean", "x*", Formula<Mean>},
      {"Min", "x*", Formula<Folded<kMin>>},
      {"Mish", "x", Formula<Mish>},
      {"Mod", "xx", Formula<Mod>, "fmod:i"},
      {"Mul", "xx", Formula<Plain<kMul>>},
      {"Neg", "x", Formula<Plain<kNeg>>},
      {"Not", "n", Formula<Not>},
      {"Or", "nn", Formula<Or>},
      {"PRelu", "xw", Formula<PRelu>},
      {"Pow", "xb", Formula<Pow>},
      {"Reciprocal", "x", Formula<Reciprocal>},
      {"Relu", "x", Formula<Relu>},
      {"Round", "n", Formula<Rounded>},
      {"Selu", "x", Formula<Selu>, "alpha:f gamma:f"},
      {"Shrink", "x", Formula<Shrink>, "bias:f lambd:f"},
      {"Sigmoid", "x", Formula<Sigmoid>},
      {"Sign", "n", Formula<Sign>},
      {"Sin", "x", Formula<Plain<kSin>>},
      {"Sinh", "x", Formula<Sinh>},
      {"Softplus", "x", Formula<Softplus>},
      {"Softsign", "x", Formula<Softsign>},
      {"Sqrt", "x", Formula<Plain<kSqrt>>},
      {"Sub", "xx", Formula<Plain<kSub>>},
      {"Sum", "x*", Formula<Folded<kAdd>>},
      {"Swish", "x", Formula<Swish>, "alpha:f"},
      {"Tan", "x", Formula<Tan>},
      {"Tanh", "x", Formula<Plain<kTanh>>},
      {"ThresholdedRelu", "x", Formula<ThresholdedRelu>, "alpha:f"},
      {"Where", "nxx", Formula<Where>},
      {"Xor", "nn", Formula<Xor>},
  };
}

}  // namespace sluice::onnx
