// The inner loops of the transforms. loops.cc is compiled for each instruction set, and every copy gives the
// same bits.
#pragma once

#include <cstdint>

#include "job/data/image/image.h"

namespace sluice::image {

// So many bytes may be read past the last pixel that a filter needs. They do not affect the result.
inline constexpr int kOverread = 16;

// Weights in fixed point. A result is (bias + the weighted sum) >> shift, clamped to a byte.
struct Weights {
  const int16_t* values;  // For each result, `taps` of them and then a zero if that is odd.
  int taps;
  int shift;
  int bias;
};

// A warp has four weights, of kWarpBits, for each of 2^kPhaseBits positions between two pixels.
inline constexpr int kWarpBits = 14;
inline constexpr int kPhaseBits = 10;
inline constexpr int kPositionBits = 32;

// A straight walk over an image, in fixed point of kPositionBits. The whole part of a position is the top
// left of the 4x4 pixels that are mixed.
struct Walk {
  int64_t x;
  int64_t y;
  int64_t step_x;
  int64_t step_y;
};

// Static, so that each instruction set has its own copy.
static inline const uint8_t* CornerOf(const Walk& walk, const uint8_t* origin, int64_t stride) {
  return origin + (walk.y >> kPositionBits) * stride + (walk.x >> kPositionBits) * kChannels;
}
static inline int PhaseOf(int64_t position) {
  return static_cast<int>(static_cast<uint32_t>(position) >> (kPositionBits - kPhaseBits));
}

struct Normalisation {
  float scale[kChannels];
  float offset[kChannels];
};

struct PixelLoops {
  // Pixel x of each row of `to` mixes the pixels from first[x] on. Writes one byte past each row.
  void (*mix_columns)(const View& from, const int* first, Weights weights, const View& to);
  // to[i] mixes from[i], from[i + step], and so on.
  void (*mix_rows)(const uint8_t* from, int64_t step, Weights weights, int bytes, uint8_t* to);
  void (*warp)(const View& from, Walk walk, const int16_t* phases, int pixels, uint8_t* to);
  // Luma, in all three channels.
  void (*grey)(const uint8_t* from, int64_t pixels, uint8_t* to);
  // Pillow's SMOOTH filter. Reads the pixels all round.
  void (*smooth)(const uint8_t* from, int64_t stride, int bytes, uint8_t* to);
  // image = base + factor * (image - base)
  void (*blend)(const uint8_t* base, float factor, int64_t bytes, uint8_t* image);
  // byte * scale + offset, not fused.
  void (*normalise)(const uint8_t* from, const Normalisation& by, int64_t pixels, float* to);
  // Each gets this share of the other.
  void (*exchange)(float* first, float* second, float share, int64_t count);
};

namespace baseline {
extern const PixelLoops kPixelLoops;
}
namespace avx2 {
extern const PixelLoops kPixelLoops;
}

// For the CPU back end's instruction set.
const PixelLoops& ChosenPixelLoops();

}  // namespace sluice::image
