#include <immintrin.h>

#include <cmath>

#include "core/backend/scalar_ops.h"
#include "core/base/half.h"
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/cpu/vector/functions.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// ---- Formulas

// Each formula is a function of a, b and c. The compiler drops the loads of those that it does not read.
template <typename Out, typename In, auto kFormula, typename First = In>
void Loop(void* out, const void* a, const void* b, const void* c, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const auto value =
        kFormula(static_cast<const First*>(a)[i], static_cast<const In*>(b)[i], static_cast<const In*>(c)[i]);
    // GCC does not vectorise a conversion from bool.
    if constexpr (__is_same(decltype(value), const bool) && __is_same(Out, float)) {
      static_cast<Out*>(out)[i] = BitCast<float>(-static_cast<uint32_t>(value) & BitCast<uint32_t>(1.0F));
    } else {
      static_cast<Out*>(out)[i] = static_cast<Out>(value);
    }
  }
}

#define SLUICE_FORMULA(formula) \
  [](auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) { return (formula); }

constexpr auto kIdentity = SLUICE_FORMULA(a);
constexpr auto kNotZero = SLUICE_FORMULA(a != 0);
constexpr auto kSaturate = SLUICE_FORMULA(SaturatingCast(a));
constexpr auto kChoose = SLUICE_FORMULA(a != 0 ? b : c);

// Each result depends on its own angle alone, whichever loop computes it.
template <bool kCosine>
void SineLoop(void* out, const void* a, const void* b, const void* c, int64_t count) {
  const auto* x = static_cast<const float*>(a);
  int large = 0;
#pragma omp simd reduction(| : large)
  for (int64_t i = 0; i < count; ++i) large |= static_cast<int>(fabsf(x[i]) > kLargestQuickAngle);
  if (large == 0) return Loop<float, float, SLUICE_FORMULA(Sine<kCosine>(a))>(out, a, b, c, count);
  for (int64_t i = 0; i < count; ++i)
    static_cast<float*>(out)[i] =
        fabsf(x[i]) > kLargestQuickAngle ? (kCosine ? cosf : sinf)(x[i]) : Sine<kCosine>(x[i]);
}

// A long formula waits for its own results, unless its instructions are mixed with those for other vectors.
template <Vector kFormula(Vector)>
// NOLINTNEXTLINE(clang-diagnostic-unknown-attributes)
__attribute__((flatten, optimize("schedule-insns", "sched-pressure"))) void MixedLoop(
    void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  constexpr int kVectors = 6;
  const auto* x = static_cast<const float*>(a);
  auto* y = static_cast<float*>(out);
  int64_t at = 0;
  for (; at + kVectors * kLanes <= count; at += kVectors * kLanes) {
    Vector results[kVectors];
#pragma GCC unroll 6
    for (int i = 0; i < kVectors; ++i) results[i] = kFormula(Load(x + at + i * kLanes));
#pragma GCC unroll 6
    for (int i = 0; i < kVectors; ++i) Store(results[i], y + at + i * kLanes);
  }
  for (; at < count; at += kLanes) StoreFirst(kFormula(LoadFirst(x + at, count - at)), count - at, y + at);
}

ElementLoop Apply(ScalarOp op, bool floats) {
#define SLUICE_CASE(enumerator, IntegerResult, of_floats, of_integers) \
  case ScalarOp::enumerator:                                           \
    return floats ? Loop<float, float, SLUICE_FORMULA(of_floats)>      \
                  : Loop<IntegerResult, int64_t, SLUICE_FORMULA(of_integers)>;
#define SLUICE_ARITHMETIC(enumerator, name, arity, ...) SLUICE_CASE(enumerator, int64_t, __VA_ARGS__)
#define SLUICE_COMPARISON(enumerator, name, arity, ...) SLUICE_CASE(enumerator, float, __VA_ARGS__)
#define SLUICE_FLOAT(enumerator, name, arity, formula) \
  case ScalarOp::enumerator:                           \
    return Loop<float, float, SLUICE_FORMULA(formula)>;
  if (op == ScalarOp::kSin) return SineLoop<false>;
  if (op == ScalarOp::kCos) return SineLoop<true>;
  if (op == ScalarOp::kLogistic) return MixedLoop<Logistic>;
  if (op == ScalarOp::kNormalCdf) return MixedLoop<NormalCdf>;
  switch (op) {
    SLUICE_ARITHMETIC_OPS(SLUICE_ARITHMETIC)
    SLUICE_COMPARISON_OPS(SLUICE_COMPARISON)
    SLUICE_FLOAT_OPS(SLUICE_FLOAT)
    default:
      return floats ? Loop<float, float, kChoose> : Loop<int64_t, int64_t, kChoose, float>;
  }
}

constexpr auto kWidenBFloat = SLUICE_FORMULA(Widen(BFloat{a}));
constexpr auto kNarrowBFloat = SLUICE_FORMULA(Narrow<BFloat>(a).bits);

#ifdef __AVX2__
// Every CPU with AVX2 and FMA has instructions for f16, which the compiler does not vectorise by itself.
void LoadHalves(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  const auto* from = static_cast<const uint16_t*>(a);
  auto* to = static_cast<float*>(out);
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  for (; i < count; ++i) to[i] = Widen(Half{from[i]});
}

void StoreHalves(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  const auto* from = static_cast<const float*>(a);
  auto* to = static_cast<uint16_t*>(out);
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  for (; i < count; ++i) to[i] = Narrow<Half>(from[i]).bits;
}

constexpr ElementLoop kLoadHalves = LoadHalves;
constexpr ElementLoop kStoreHalves = StoreHalves;
#else
constexpr ElementLoop kLoadHalves = Loop<float, uint16_t, SLUICE_FORMULA(Widen(Half{a}))>;
constexpr ElementLoop kStoreHalves = Loop<uint16_t, float, SLUICE_FORMULA(Narrow<Half>(a).bits)>;
#endif

ElementLoop LoadOf(DType dtype) {
  if (dtype == DType::kF32) return Loop<float, float, kIdentity>;
  if (dtype == DType::kF16) return kLoadHalves;
  if (dtype == DType::kBF16) return Loop<float, uint16_t, kWidenBFloat>;
  if (dtype == DType::kBool) return Loop<float, uint8_t, kNotZero>;
  return dtype == DType::kU8 ? Loop<int64_t, uint8_t, kIdentity> : Loop<int64_t, int32_t, kIdentity>;
}

ElementLoop StoreOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return kStoreHalves;
    case DType::kBF16:
      return Loop<uint16_t, float, kNarrowBFloat>;
    case DType::kBool:
      return Loop<uint8_t, float, kNotZero>;
    case DType::kU8:
      return Loop<uint8_t, int64_t, kIdentity>;
    case DType::kI32:
      return Loop<int32_t, int64_t, kIdentity>;
    case DType::kI64:
      return Loop<int64_t, int64_t, kIdentity>;
    default:
      return Loop<float, float, kIdentity>;
  }
}

template <typename T>
void Fill(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  const T value = *static_cast<const T*>(a);
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = value;
}

}  // namespace

extern const BlockLoops kBlockLoops;  // In element_blocks.cc.

constinit const ElementLoops kElementLoops{.apply = Apply,
                                           .load = LoadOf,
                                           .store = StoreOf,
                                           .fill_float = Fill<float>,
                                           .fill_integer = Fill<int64_t>,
                                           .float_to_integer = Loop<int64_t, float, kSaturate>,
                                           .integer_to_float = Loop<float, int64_t, kIdentity>,
                                           .float_to_bool = Loop<float, float, kNotZero>,
                                           .integer_to_bool = Loop<float, int64_t, kNotZero>,
                                           .blocks = &kBlockLoops};

}  // namespace sluice::cpu::SLUICE_ISA
