// The arithmetic of every elementwise op, once. The CPU back end compiles these formulas and the CUDA
// back end prints them, so they may use only what C++ and NVRTC both have without headers.
#pragma once

// X(enumerator, name, arity, formula over float a, b, c, formula over 64-bit integers a, b, c)
// A bool is computed as the float 0 or 1. Narrow integers are computed in 64 bits and cut when stored,
// so an expression has them only as inputs, constants and results.
#define SLUICE_ARITHMETIC_OPS(X)                                \
  X(kAdd, "add", 2, a + b, a + b)                               \
  X(kSub, "sub", 2, a - b, a - b)                               \
  X(kMul, "mul", 2, a* b, a* b)                                 \
  X(kDiv, "div", 2, a / b, b == 0 ? 0 : b == -1 ? -a : a / b)   \
  X(kMax, "max", 2, (a > b || a != a) ? a : b, a > b ? a : b)   \
  X(kMin, "min", 2, (a < b || a != a) ? a : b, a < b ? a : b)   \
  X(kRem, "rem", 2, fmodf(a, b), b == 0 || b == -1 ? 0 : a % b) \
  X(kNeg, "neg", 1, -a, -a)                                     \
  X(kAbs, "abs", 1, fabsf(a), a < 0 ? -a : a)

// As above, but the result is a bool.
#define SLUICE_COMPARISON_OPS(X)                 \
  X(kLess, "less", 2, a < b, a < b)              \
  X(kLessEqual, "less_equal", 2, a <= b, a <= b) \
  X(kEqual, "equal", 2, a == b, a == b)

// X(enumerator, name, arity, formula over float a, b, c)
#define SLUICE_FLOAT_OPS(X)                                            \
  X(kExp, "exp", 1, expf(a))                                           \
  X(kExpm1, "expm1", 1, expm1f(a))                                     \
  X(kLog, "log", 1, logf(a))                                           \
  X(kLog1p, "log1p", 1, log1pf(a))                                     \
  X(kAtan, "atan", 1, atanf(a))                                        \
  X(kSqrt, "sqrt", 1, sqrtf(a))                                        \
  X(kPow, "pow", 2, powf(a, b))                                        \
  X(kSin, "sin", 1, sinf(a))                                           \
  X(kCos, "cos", 1, cosf(a))                                           \
  X(kTanh, "tanh", 1, tanhf(a))                                        \
  X(kErf, "erf", 1, erff(a))                                           \
  X(kLogistic, "logistic", 1, 1.0f / (1.0f + expf(-a)))                \
  X(kNormalCdf, "normal_cdf", 1, 0.5f + 0.5f * erff(a * 0.707106781f)) \
  X(kFloor, "floor", 1, floorf(a))                                     \
  X(kRelu, "relu", 1, a < 0.0f ? 0.0f : a)                             \
  X(kReluGrad, "relu_grad", 2, b <= 0.0f ? 0.0f : a)
