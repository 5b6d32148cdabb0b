// Reads and writes f32 or bf16 elements as one float, or as a vector of any width.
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
  return BitCast<T>(__builtin_convertvector(shorts, typename Like<uint32_t, T>::Type) << 16);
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
