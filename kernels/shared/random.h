// Counter-based random numbers: each value is a pure function of a key and an index.
//
// Ranks make their weights independently, so every machine must get the same bits. Hence no libm here
// but the correctly rounded sqrtf and fmaf, and no product that a compiler could fuse with a sum.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/base/portable.h"

namespace sluice {

// The value at `index` is number `index % kRandomBlock` of block `index / kRandomBlock`.
inline constexpr int kRandomBlock = 4;

template <typename T>
struct RandomBlock {
  T values[kRandomBlock];
};

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), of the counter's halves a and
// b. `multiply` gives the 64 bits of a product of 32. A Word may be a vector, of whose lanes the low 32 bits
// count.
template <typename Word, typename Multiply>
SLUICE_PORTABLE RandomBlock<Word> PhiloxRounds(uint64_t key, Word a, Word b, Multiply multiply) {
  auto key0 = static_cast<uint32_t>(key);
  auto key1 = static_cast<uint32_t>(key >> 32);
  Word c{};
  Word d{};
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const auto first = multiply(0xD2511F53, a);
    const auto second = multiply(0xCD9E8D57, c);
    a = static_cast<Word>(second >> 32) ^ b ^ key0;
    b = static_cast<Word>(second);
    c = static_cast<Word>(first >> 32) ^ d ^ key1;
    d = static_cast<Word>(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

SLUICE_PORTABLE RandomBlock<uint32_t> Philox(uint64_t key, uint64_t counter) {
  return PhiloxRounds(key, static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32),
                      [](uint64_t factor, uint32_t word) { return factor * word; });
}

// The key of ops::kRandom if it is given a step. No value's block has a counter with the top bit set.
SLUICE_PORTABLE uint64_t KeyAtStep(uint64_t key, int64_t step) {
  const RandomBlock<uint32_t> bits = Philox(key, ~static_cast<uint64_t>(step));
  return uint64_t{bits.values[1]} << 32 | bits.values[0];
}

namespace random_internal {

// On [0, 1), from the top 24 bits.
SLUICE_PORTABLE float Unit(uint32_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24F;
}

// sqrt(-2 ln u) for a u on (0, 1].
SLUICE_PORTABLE float Radius(uint32_t bits) {
  const auto scaled = static_cast<float>(static_cast<int32_t>(bits >> 8) + 1);  // u * 2^24
  // u = m * 2^exponent with m on [sqrt(1/2), sqrt(2)), where ln m = 2 atanh(s) converges fast.
  int32_t pattern = 0;
  memcpy(&pattern, &scaled, sizeof pattern);
  const int32_t exponent = (pattern - 0x3F3504F3) >> 23;
  pattern -= exponent << 23;
  float m = 0;
  memcpy(&m, &pattern, sizeof m);
  const float s = (m - 1) / (m + 1);
  const float s2 = s * s;
  const float series = fmaf(fmaf(fmaf(fmaf(1.0F / 9, s2, 1.0F / 7), s2, 1.0F / 5), s2, 1.0F / 3), s2, 1);
  return sqrtf(fmaf(static_cast<float>(24 - exponent), 1.38629436F, -4 * s * series));
}

// Box-Muller. The angle is drawn as a half-angle on [-pi/4, pi/4) and a side of the circle.
SLUICE_PORTABLE void NormalPair(uint32_t radius_bits, uint32_t angle_bits, float& first, float& second) {
  const float h = static_cast<float>(static_cast<int32_t>(angle_bits) >> 8) * (1.57079633F * 0x1p-24F);
  const float h2 = h * h;
  const float sine = h * fmaf(fmaf(fmaf(-1.0F / 5040, h2, 1.0F / 120), h2, -1.0F / 6), h2, 1);
  const float cosine = fmaf(fmaf(fmaf(fmaf(1.0F / 40320, h2, -1.0F / 720), h2, 1.0F / 24), h2, -0.5F), h2, 1);
  const float radius = Radius(radius_bits) * static_cast<float>(static_cast<int32_t>(angle_bits & 2) - 1);
  first = radius * fmaf(-2 * sine, sine, 1);
  second = radius * (2 * sine * cosine);
}

}  // namespace random_internal

// Uniform on [0, 1).
SLUICE_PORTABLE RandomBlock<float> UniformBlock(uint64_t key, uint64_t block) {
  using random_internal::Unit;
  const RandomBlock<uint32_t> bits = Philox(key, block);
  return {{Unit(bits.values[0]), Unit(bits.values[1]), Unit(bits.values[2]), Unit(bits.values[3])}};
}

// Standard normal.
SLUICE_PORTABLE RandomBlock<float> NormalBlock(uint64_t key, uint64_t block) {
  const RandomBlock<uint32_t> bits = Philox(key, block);
  RandomBlock<float> result{};
  random_internal::NormalPair(bits.values[0], bits.values[1], result.values[0], result.values[1]);
  random_internal::NormalPair(bits.values[2], bits.values[3], result.values[2], result.values[3]);
  return result;
}

// The element of ops::kRandom whose row-major index in the whole tensor is `index`.
SLUICE_PORTABLE float RandomValue(uint64_t key, uint64_t index, bool normal) {
  const uint64_t block = index / kRandomBlock;
  return (normal ? NormalBlock(key, block) : UniformBlock(key, block)).values[index % kRandomBlock];
}

}  // namespace sluice
