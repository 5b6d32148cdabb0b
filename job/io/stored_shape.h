#pragma once

#include <algorithm>
#include <cstdint>

#include "core/base/status.h"
#include "core/tensor.h"

namespace sluice {

// Refuses a shape from a file if it has more axes than NumPy allows, or if arithmetic on it could overflow:
// in the widest type, and whatever empty axes it has.
inline absl::Status CheckStoredShape(const Shape& shape) {
  constexpr size_t kMaxAxes = 64;
  if (shape.size() > kMaxAxes)
    return Invalid("the shape has ", shape.size(), " axes, but may have at most ", kMaxAxes);
  int64_t bytes = sizeof(int64_t);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      return Invalid("the shape ", ToString(shape), " is too large");
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice
