// Calls no shared inline function, since the linker might keep this file's AVX2 copy of it for everyone.
#include "job/data/image/transforms/vector/loops.h"

#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace sluice::image::SLUICE_ISA {
namespace {

constexpr int kVectorBytes = 32;
// A warp drops these bits between its two directions, so that 16 hold what is left.
constexpr int kDroppedBits = 8;

uint8_t Saturate(int value) { return static_cast<uint8_t>(value < 0 ? 0 : value > 255 ? 255 : value); }

int Padded(int taps) { return taps + taps % 2; }

uint8_t Mix(const uint8_t* from, int64_t step, const Weights& weights) {
  int sum = weights.bias;
  for (int tap = 0; tap < weights.taps; ++tap) sum += from[tap * step] * weights.values[tap];
  return Saturate(sum >> weights.shift);
}

#ifdef __AVX2__

__m256i LoadHalves(const uint8_t* low, const uint8_t* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high), reinterpret_cast<const __m128i*>(low));
}

__m256i BroadcastPair(const int16_t* weights) { return _mm256_broadcastd_epi32(_mm_loadu_si32(weights)); }

// In each half: the weighted sum of pixels kFirst and kFirst + 1, as 32-bit red, green, blue and zero.
template <int kFirst>
__m256i MixPair(__m256i pixels, __m256i weights) {
  constexpr char kAt = kFirst * kChannels;
  const __m128i order =
      _mm_setr_epi8(kAt, -1, kAt + 3, -1, kAt + 1, -1, kAt + 4, -1, kAt + 2, -1, kAt + 5, -1, -1, -1, -1, -1);
  return _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(order)), weights);
}

__m256i MixFour(__m256i pixels, const int16_t* weights) {
  return _mm256_add_epi32(MixPair<0>(pixels, BroadcastPair(weights)),
                          MixPair<2>(pixels, BroadcastPair(weights + 2)));
}

// Four rows at a time, which share their weights.
void MixColumns(const View& from, const int* first, Weights weights, const View& to) {
  const int taps = Padded(weights.taps);
  const auto [width, height] = to.size;
  const __m256i bias = _mm256_set1_epi32(weights.bias);
  const __m256i shift = _mm256_set1_epi32(weights.shift);
  for (int y = 0; y < height; y += 4) {
    const uint8_t* in[4];
    uint8_t* out[4];
    for (int i = 0; i < 4; ++i) {
      const int row = y + i < height ? y + i : height - 1;
      in[i] = from.data + row * from.stride;
      out[i] = to.data + row * to.stride;
    }
    const int16_t* values = weights.values;
    for (int64_t x = 0; x < width; ++x) {
      __m256i upper = bias;
      __m256i lower = bias;
      int64_t at = int64_t{first[x]} * kChannels;
      for (int fours = taps / 4; fours > 0; --fours, at += 4 * kChannels, values += 4) {
        upper = _mm256_add_epi32(upper, MixFour(LoadHalves(in[0] + at, in[1] + at), values));
        lower = _mm256_add_epi32(lower, MixFour(LoadHalves(in[2] + at, in[3] + at), values));
      }
      if (taps % 4 != 0) {
        const __m256i pair = BroadcastPair(values);
        upper = _mm256_add_epi32(upper, MixPair<0>(LoadHalves(in[0] + at, in[1] + at), pair));
        lower = _mm256_add_epi32(lower, MixPair<0>(LoadHalves(in[2] + at, in[3] + at), pair));
        values += 2;
      }
      const __m256i words =
          _mm256_packs_epi32(_mm256_srav_epi32(upper, shift), _mm256_srav_epi32(lower, shift));
      const __m256i bytes = _mm256_packus_epi16(words, words);
      const __m128i even = _mm256_castsi256_si128(bytes);
      const __m128i odd = _mm256_extracti128_si256(bytes, 1);
      _mm_storeu_si32(out[0] + x * kChannels, even);
      _mm_storeu_si32(out[1] + x * kChannels, odd);
      _mm_storeu_si32(out[2] + x * kChannels, _mm_srli_epi64(even, 32));
      _mm_storeu_si32(out[3] + x * kChannels, _mm_srli_epi64(odd, 32));
    }
  }
}

__m256i MixVector(const uint8_t* from, int64_t step, const Weights& weights) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i bias = _mm256_set1_epi32(weights.bias);
  __m256i sums[4] = {bias, bias, bias, bias};
  for (int tap = 0; tap < weights.taps; tap += 2) {
    const uint8_t* row = from + tap * step;
    const uint8_t* next = tap + 1 < weights.taps ? row + step : row;
    const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row));
    const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(next));
    const __m256i low = _mm256_unpacklo_epi8(a, b);
    const __m256i high = _mm256_unpackhi_epi8(a, b);
    const __m256i pair = BroadcastPair(weights.values + tap);
    sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
    sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
    sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
    sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
  }
  for (__m256i& sum : sums) sum = _mm256_srav_epi32(sum, _mm256_set1_epi32(weights.shift));
  return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
}

void WarpPixel(const uint8_t* corner, int64_t stride, const int16_t* across, const int16_t* down,
               uint8_t* to) {
  const __m256i even = MixFour(LoadHalves(corner, corner + 2 * stride), across);
  const __m256i odd = MixFour(LoadHalves(corner + stride, corner + 3 * stride), across);
  const __m256i rows = _mm256_blend_epi16(_mm256_srli_epi32(even, kDroppedBits),
                                          _mm256_slli_epi32(odd, 16 - kDroppedBits), 0xAA);
  const __m256i halves =
      _mm256_madd_epi16(rows, _mm256_blend_epi32(BroadcastPair(down), BroadcastPair(down + 2), 0xF0));
  const __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  const __m128i words = _mm_packs_epi32(_mm_srai_epi32(sum, 2 * kWarpBits - kDroppedBits), sum);
  const int pixel = _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
  std::memcpy(to, &pixel, kChannels);
}

#else

void MixColumns(const View& from, const int* first, Weights weights, const View& to) {
  const auto [width, height] = to.size;
  for (int y = 0; y < height; ++y) {
    const uint8_t* row = from.data + y * from.stride;
    uint8_t* out = to.data + y * to.stride;
    const int16_t* values = weights.values;
    for (int x = 0; x < width; ++x, values += Padded(weights.taps)) {
      const uint8_t* in = row + int64_t{first[x]} * kChannels;
      int sums[kChannels] = {weights.bias, weights.bias, weights.bias};
      for (int tap = 0; tap < weights.taps; ++tap) {
        for (int& sum : sums) sum += *in++ * values[tap];
      }
      for (const int sum : sums) *out++ = Saturate(sum >> weights.shift);
    }
  }
}

struct Bytes {
  uint8_t values[kVectorBytes];
};

Bytes MixVector(const uint8_t* from, int64_t step, const Weights& weights) {
  int sums[kVectorBytes] = {};
  for (int tap = 0; tap < weights.taps; ++tap) {
    for (int i = 0; i < kVectorBytes; ++i) sums[i] += from[tap * step + i] * weights.values[tap];
  }
  Bytes mixed;
  for (int i = 0; i < kVectorBytes; ++i)
    mixed.values[i] = Saturate((sums[i] + weights.bias) >> weights.shift);
  return mixed;
}

void WarpPixel(const uint8_t* corner, int64_t stride, const int16_t* across, const int16_t* down,
               uint8_t* to) {
  for (int c = 0; c < kChannels; ++c) {
    int sum = 0;
    for (int y = 0; y < 4; ++y) {
      int row = 0;
      for (int x = 0; x < 4; ++x) row += corner[y * stride + x * kChannels + c] * across[x];
      sum += (row >> kDroppedBits) * down[y];
    }
    to[c] = Saturate(sum >> (2 * kWarpBits - kDroppedBits));
  }
}

#endif

void MixRows(const uint8_t* from, int64_t step, Weights weights, int bytes, uint8_t* to) {
  if (bytes < kVectorBytes) {
    for (int i = 0; i < bytes; ++i) to[i] = Mix(from + i, step, weights);
    return;
  }
  for (int i = 0; i < bytes; i += kVectorBytes) {
    const int at = i + kVectorBytes <= bytes ? i : bytes - kVectorBytes;  // The last two may overlap.
    const auto mixed = MixVector(from + at, step, weights);
    std::memcpy(to + at, &mixed, kVectorBytes);
  }
}

void Warp(const View& from, Walk walk, const int16_t* phases, int pixels, uint8_t* to) {
  const uint8_t* origin = from.data;
  const int64_t stride = from.stride;
  for (int i = 0; i < pixels; ++i, to += kChannels, walk.x += walk.step_x, walk.y += walk.step_y) {
    WarpPixel(CornerOf(walk, origin, stride), stride, phases + 4 * PhaseOf(walk.x),
              phases + 4 * PhaseOf(walk.y), to);
  }
}

// The compiler vectorises the rest.

void Grey(const uint8_t* __restrict from, int64_t pixels, uint8_t* __restrict to) {
  for (int64_t i = 0; i < pixels; ++i, from += kChannels, to += kChannels) {
    // ITU-R 601, in 16 bits.
    to[0] = to[1] = to[2] =
        static_cast<uint8_t>((from[0] * 19595 + from[1] * 38470 + from[2] * 7471 + 32768) >> 16);
  }
}

void Smooth(const uint8_t* __restrict from, int64_t stride, int bytes, uint8_t* __restrict to) {
  const auto three = [](const uint8_t* at) { return at[-kChannels] + at[0] + at[kChannels]; };
  for (int i = 0; i < bytes; ++i, ++from) {
    const auto sum =
        static_cast<uint16_t>(three(from - stride) + three(from) + three(from + stride) + 4 * *from + 6);
    to[i] = static_cast<uint8_t>(sum / 13);
  }
}

void Blend(const uint8_t* __restrict base, float factor, int64_t bytes, uint8_t* __restrict image) {
  for (int64_t i = 0; i < bytes; ++i) {
    const float blended = static_cast<float>(base[i]) + factor * static_cast<float>(image[i] - base[i]);
    image[i] = Saturate(static_cast<int>(blended));
  }
}

void Normalise(const uint8_t* __restrict from, const Normalisation& by, int64_t pixels,
               float* __restrict to) {
  constexpr int kBlock = kVectorBytes * kChannels;  // Whole pixels and whole vectors.
  float scale[kBlock];
  float offset[kBlock];
  for (int i = 0; i < kBlock; i += kChannels) {
    std::memcpy(scale + i, by.scale, sizeof by.scale);
    std::memcpy(offset + i, by.offset, sizeof by.offset);
  }
  const auto convert = [&](int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]) * scale[i] + offset[i];
  };
  int64_t left = pixels * kChannels;
  for (; left >= kBlock; left -= kBlock, from += kBlock, to += kBlock) convert(kBlock);
  convert(left);
}

void Exchange(float* __restrict first, float* __restrict second, float share, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float passed = share * (second[i] - first[i]);
    first[i] += passed;
    second[i] -= passed;
  }
}

}  // namespace

const PixelLoops kPixelLoops = {MixColumns, MixRows, Warp, Grey, Smooth, Blend, Normalise, Exchange};

}  // namespace sluice::image::SLUICE_ISA
