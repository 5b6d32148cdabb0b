#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace sluice {

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    // Rounds to nearest even, which would turn some NaNs into infinities.
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

  uint16_t bits = 0;
};

}  // namespace sluice
