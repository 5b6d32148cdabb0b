// Chooses among the float types at run time, in host and device code.
#pragma once

#include <cstdint>

#include "core/base/half.h"

namespace sluice {

enum class DType : uint8_t;
enum class FloatFormat : uint8_t { kF32, kF16, kBF16 };

// Host code only.
FloatFormat FormatOf(DType dtype);

// Calls `run` with a value of the type that stores `format`.
template <typename Run>
SLUICE_PORTABLE auto WithElement(FloatFormat format, Run run) {
  if (format == FloatFormat::kF32) return run(float{});
  if (format == FloatFormat::kF16) return run(Half{});
  return run(BFloat{});
}

}  // namespace sluice
