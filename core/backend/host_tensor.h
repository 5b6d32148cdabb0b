#pragma once

#include <cmath>
#include <cstring>
#include <string_view>

#include "core/base/status.h"
#include "core/tensor.h"

namespace sluice {

// For a user's tensor whose elements the host is about to read.
inline absl::Status CheckOnHost(std::string_view what, const Tensor& tensor) {
  if (tensor.gpu()) return Invalid(what, " is on GPU ", *tensor.gpu(), ", but must be in the host's memory");
  if (tensor.data() == nullptr && tensor.size() != 0)
    return Invalid(what, " has the shape ", ToString(tensor.shape()), ", but its data is null");
  return absl::OkStatus();
}

// Bit for bit, with `b` in the type of `a`.
inline bool SameValues(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() &&
         (a.size() == 0 || std::memcmp(a.data(), b.Cast(a.dtype()).data(), a.bytes()) == 0);
}

// That storing it as `dtype` makes no finite element infinite.
inline absl::Status CheckFits(std::string_view what, const Tensor& tensor, DType dtype) {
  constexpr float kRoundsToInfinity = 65520;
  if (dtype != DType::kF16 || tensor.dtype() == dtype) return absl::OkStatus();
  const Tensor wide = tensor.Cast(DType::kF32);
  for (const float value : wide.values<float>()) {
    if (std::isfinite(value) && std::abs(value) >= kRoundsToInfinity)
      return Invalid(what, " has the value ", value, ", but is stored in f16, which ends at 65504");
  }
  return absl::OkStatus();
}

}  // namespace sluice
