// Reads and writes f32 or bf16 elements as one float, or as a vector of any width. Also reads f16.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/base/half.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// As many of `Lane` as `T` has floats.
template <typename Lane, typename T>
struct Like {
  // NOLINTNEXTLINE(modernize-use-using): an alias would lose the attribute.
  typedef Lane Type __attribute__((vector_size(sizeof(T) / sizeof(float) * sizeof(Lane))));
};

template <typename T, typename Element>
SLUICE_PORTABLE T Read(const Element* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
SLUICE_PORTABLE T Read(const BFloat* from) {
  using Shorts = Like<uint16_t, T>::Type;
  const auto shorts = Read<Shorts>(&from->bits);
#ifdef __AVX512F__
  // GCC would widen the two halves apart.
  if constexpr (sizeof(T) == sizeof(__m512i)) {
    const __m512i words = _mm512_maskz_cvtepu16_epi32(0xffff, BitCast<__m256i>(shorts));
    return BitCast<T>(BitCast<typename Like<uint32_t, T>::Type>(words) << 16);
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(T) == sizeof(__m256i))
    return BitCast<T>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(BitCast<__m128i>(shorts)), 16));
#endif
  return BitCast<T>(__builtin_convertvector(shorts, typename Like<uint32_t, T>::Type) << 16);
}

SLUICE_PORTABLE Vector Load(const BFloat* from) { return Read<Vector>(from); }

SLUICE_PORTABLE Vector Load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, Read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(Read<__m128i>(from));
#else
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = Widen(from[i]);
  return Load(lanes);
#endif
}

template <typename Element>
SLUICE_PORTABLE Vector LoadFirst(const Element* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  Element lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
  return Load(lanes);
}

template <typename T, typename Element>
SLUICE_PORTABLE void Write(const T& value, Element* to) {
  memcpy(to, &value, sizeof value);
}

// Rounds as Narrow<BFloat> does.
template <typename T>
SLUICE_PORTABLE void Write(const T& value, BFloat* to) {
  const auto floats = BitCast<typename Like<float, T>::Type>(value);
  const auto bits = BitCast<typename Like<uint32_t, T>::Type>(value);
  const auto rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  // NOLINTNEXTLINE(misc-redundant-expression)
  const auto upper = (floats == floats ? rounded : bits | 0x400000U) >> 16;
  Write(__builtin_convertvector(upper, typename Like<uint16_t, T>::Type), &to->bits);
}

}  // namespace sluice::cpu::SLUICE_ISA
