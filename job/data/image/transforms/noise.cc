#include "job/data/image/transforms/noise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "job/data/image/recipe.h"

namespace sluice::image {
namespace {

constexpr int kDraws = 1 << 16;
using Quantiles = std::array<uint8_t, kDraws>;

// Each code has the share of the 16-bit draws that the normal distribution gives to the values nearest it.
Quantiles MakeQuantiles() {
  Quantiles codes;
  auto next = codes.begin();
  for (int code = 0; code < 255; ++code) {
    const double upper_edge = (code + 0.5 - kNoiseZero) * kNoiseStep;
    const auto end = codes.begin() + std::lrint(std::erfc(-upper_edge / std::numbers::sqrt2) / 2 * kDraws);
    std::fill(next, end, code);
    next = end;
  }
  std::fill(next, codes.end(), 255);
  return codes;
}

}  // namespace

void FillWithNoise(const View& area, Random& random) {
  static const Quantiles kCodes = MakeQuantiles();
  constexpr int kBlock = 2 * kRandomBlock;
  const int bytes = area.size.width * kChannels;
  for (int y = 0; y < area.size.height; ++y) {
    uint8_t* row = area.row(y);
    for (int at = 0; at < bytes; at += kBlock) {
      const RandomBlock<uint32_t> bits = random.Bits();
      for (int i = 0; i < std::min(kBlock, bytes - at); ++i) {
        row[at + i] = kCodes[static_cast<uint16_t>(bits.values[i / 2] >> (i % 2 * 16))];
      }
    }
  }
}

}  // namespace sluice::image
