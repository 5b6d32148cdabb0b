#pragma once

#include <cstdint>

#include "core/base/portable.h"

namespace sluice {

// What ScalarOp::kCast makes of a float.
SLUICE_PORTABLE int64_t SaturatingCast(double value) {
  if (value >= 0x1p63) return INT64_MAX;
  if (value <= -0x1p63) return INT64_MIN;
  return value == value ? static_cast<int64_t>(value) : 0;
}

}  // namespace sluice
