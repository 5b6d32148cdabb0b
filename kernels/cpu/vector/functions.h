// exp, log, tanh and erf, which code in this namespace finds before the C library's. They have no branches or
// calls, so loops over them vectorise. Each polynomial in floats is a minimax fit over the range that its
// comment gives.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/base/half.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// What a comparison of Vectors gives.
using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));

// The constant term comes first.
template <typename Float, typename First, typename... Rest>
SLUICE_PORTABLE auto Polynomial(Float x, First first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + x * Polynomial(x, rest...);
  }
}

// ln 2 in two parts, the first so short that its product with any exponent is exact.
constexpr float kLn2High = 0x1.63p-1F;
constexpr float kLn2Low = -2.12194440e-4F;

// For an exponent from -126 to 127.
SLUICE_PORTABLE float PowerOfTwo(int32_t exponent) {
  return BitCast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

SLUICE_PORTABLE Vector PowerOfTwo(Integers exponent) { return BitCast<Vector>((exponent + 127) << 23); }

// exp(x) = (1 + excess) * 2^exponent. A NaN passes into `excess`.
template <typename Float, typename Integer = int32_t>
struct SplitExp {
  SLUICE_PORTABLE explicit SplitExp(Float x) {
    constexpr float kRounder = 0x1.8p23F;  // A sum with it has an integer in its last bits.
    const Float sum = x * 1.44269504F + kRounder;
    const Float n = sum - kRounder;
    const Float r = (x - n * kLn2High) - n * kLn2Low;  // Within ln 2 / 2 of zero.
    excess =
        r + r * r * Polynomial(r, 0.49999997F, 0.166665435F, 0.0416672006F, 0.00836654939F, 0.00138825353F);
    exponent = BitCast<Integer>(sum) - BitCast<int32_t>(kRounder);
  }

  Float excess;
  Integer exponent;
};

// exp(x) for a softmax, where x is at most about 0. It costs half of what expf does. Results below 1e-30
// are 0, so that their products are seldom subnormal, which is very slow on some CPUs. A NaN stays one.
SLUICE_PORTABLE Vector DecayingExp(Vector x) {
  const SplitExp<Vector, Integers> e(x);
  const Vector power = PowerOfTwo(e.exponent);
  return x < -69 ? Vector{} : e.excess * power + power;
}

// NOLINTBEGIN(readability-identifier-naming)
SLUICE_PORTABLE float expf(float x) {
  // Some CPUs are very slow to underflow, and a masked softmax would do so all the time.
  const bool vanishes = x < -104;
  const SplitExp e(vanishes ? 0 : x > 89 ? 89 : x);
  // In two steps, which reach the subnormal numbers and infinity.
  const int32_t half = e.exponent >> 1;
  const float y = (1 + e.excess) * PowerOfTwo(half) * PowerOfTwo(e.exponent - half);
  return vanishes ? 0 : y;
}

SLUICE_PORTABLE float logf(float x) {
  const bool subnormal = x < 0x1p-126F;
  const auto bits = BitCast<int32_t>(subnormal ? x * 0x1p23F : x);
  // x = (1 + f) * 2^n, with 1 + f on [sqrt(1/2), sqrt(2)).
  const int32_t exponent = (bits - BitCast<int32_t>(0.707106781F)) >> 23;
  const float f = BitCast<float>(bits - (exponent << 23)) - 1;
  const auto n = static_cast<float>(exponent - (subnormal ? 23 : 0));
  const float rest = f * f *
                     Polynomial(f, -0.499999881F, 0.333333254F, -0.250015855F, 0.200019836F, -0.166090459F,
                                0.141816348F, -0.132430986F, 0.129056364F, -0.0762295574F);
  const float y = (rest + n * kLn2Low) + f + n * kLn2High;
  return x > 0 ? (x < INFINITY ? y : x) : x == 0 ? -INFINITY : NAN;
}

SLUICE_PORTABLE float tanhf(float x) {
  const float size = fabsf(x);
  const SplitExp e(size > 10 ? 20 : 2 * size);
  const float scale = PowerOfTwo(e.exponent);
  const float t = e.excess * scale + (scale - 1);  // exp(2 |x|) - 1, with no cancellation near zero.
  return copysignf(t / (t + 2), x);
}

SLUICE_PORTABLE float erff(float x) {
  const float size = fabsf(x) > 4 ? 4 : fabsf(x);
  // erf(x) / x - 1 on [0, 1], and ln(1 - erf(x)) on [1, 4].
  const float near =
      size + size * Polynomial(size * size, 0.128379166F, -0.37612626F, 0.112835854F, -0.0268538091F,
                               0.00518832263F, -0.000801014539F, 7.85368757e-05F);
  const SplitExp e(Polynomial(size - 1, -1.84960556F, -2.6389668F, -0.84311831F, -0.0415007137F,
                              0.0098909298F, -0.0018261876F, 0.000185579789F));
  return copysignf(size < 1 ? near : 1 - (1 + e.excess) * PowerOfTwo(e.exponent), x);
}
// NOLINTEND(readability-identifier-naming)

// Beyond this, Sine loses the angle.
constexpr float kLargestQuickAngle = 0x1p20F;

// sin(x), or if kCosine, cos(x). In doubles, since it may be tiny, and must not exceed 1.
template <bool kCosine>
SLUICE_PORTABLE float Sine(float x) {
  constexpr float kRounder = 0x1.8p23F;
  const float sum = (x * 0.318309886F + (kCosine ? 0.5F : 0)) + kRounder;
  const double turns = (sum - kRounder) - (kCosine ? 0.5F : 0);
  // Pi in two parts, the first so short that the product is exact.
  const double r =
      (x - turns * 0x1.921fb54p1) - turns * 0x1.10b4611a62633p-29;  // Within about pi / 2 of zero.
  const double sine = r * Polynomial(r * r, 1.0, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880,
                                     -1.0 / 39916800, 1.0 / 6227020800);
  return BitCast<float>(BitCast<uint32_t>(static_cast<float>(sine)) ^ BitCast<uint32_t>(sum) << 31);
}

// Hides that it is a constant, or the compiler would blend where one instruction takes a maximum.
SLUICE_PORTABLE Vector Bound(float value) {
  asm("" : "+x"(value));
  return value - Vector{};
}
// Both keep a NaN.
SLUICE_PORTABLE Vector AtLeast(Vector x, Vector bound) { return bound > x ? bound : x; }
SLUICE_PORTABLE Vector AtMost(Vector x, Vector bound) { return bound < x ? bound : x; }

// These two take a third of the time of their formulas. Each is 0 where it would be below 1e-38 or 1e-9.
SLUICE_PORTABLE Vector Logistic(Vector x) {
  const SplitExp<Vector, Integers> e(-AtMost(AtLeast(x, Bound(-87)), Bound(87)));
  const Vector power = PowerOfTwo(e.exponent);
  return x < -87 ? Vector{} : 1 / (e.excess * power + (power + 1));
}

SLUICE_PORTABLE Vector NormalCdf(Vector x) {
  const Vector size = AtMost(BitCast<Vector>(BitCast<Integers>(x) & INT32_MAX), Bound(6));
  // The logarithm of twice the tail, on [0, 6], fitted for the tail's absolute error.
  const SplitExp<Vector, Integers> e(size * Polynomial(size, -0.797886033F, -0.318290091F, -0.0364226675F,
                                                       0.0049594631F, -0.000153718575F, -0.000100296756F,
                                                       2.02771657e-05F, -1.29546548e-06F));
  const Vector power = PowerOfTwo(e.exponent - 1);
  const Vector tail = e.excess * power + power;
  return x < -6 ? Vector{} : x < 0 ? tail : 1 - tail;
}

}  // namespace sluice::cpu::SLUICE_ISA
