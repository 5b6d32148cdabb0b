// The 16-bit floats, which are stored as such and computed as f32. Branch-free, so that loops vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/base/portable.h"

namespace sluice {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <typename To, typename From>
SLUICE_PORTABLE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

SLUICE_PORTABLE float Widen(float value) { return value; }
SLUICE_PORTABLE float Widen(BFloat value) { return BitCast<float>(uint32_t{value.bits} << 16); }
SLUICE_PORTABLE float Widen(Half value) {
  const uint32_t magnitude = value.bits & 0x7fffU;
  const uint32_t shifted = magnitude << 13;
  const uint32_t normal = shifted + (magnitude >= 0x7c00U ? 224U << 23 : 112U << 23);
  const auto subnormal = BitCast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return BitCast<float>((magnitude < 0x400U ? subnormal : normal) | (value.bits & 0x8000U) << 16);
}

// To the nearest even. A NaN stays one.
template <typename T>
SLUICE_PORTABLE T Narrow(float value);

template <>
SLUICE_PORTABLE float Narrow<float>(float value) {
  return value;
}

template <>
SLUICE_PORTABLE BFloat Narrow<BFloat>(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  return {static_cast<uint16_t>((value == value ? rounded : bits | 0x400000U) >> 16)};
}

template <>
SLUICE_PORTABLE Half Narrow<Half>(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  // Beside 0.5, a float's last bit is worth the smallest half, so the addition does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5F) - BitCast<uint32_t>(0.5F);
  const uint32_t beyond = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const uint32_t result = magnitude >= 143U << 23 ? beyond : magnitude < 113U << 23 ? subnormal : normal;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000U))};
}

}  // namespace sluice
