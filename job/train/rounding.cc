#include "job/train/rounding.h"

#include <cmath>

#include "core/base/half.h"
#include "core/base/hash.h"

namespace sluice {
namespace {

template <typename Narrowed, int kDroppedBits>
void Dither(const Tensor& weight, uint32_t phase, Narrowed* rounded) {
  // Multiples of the golden ratio cover the unit interval evenly.
  constexpr uint32_t kGoldenRatio = 0x9E3779B9;
  for (const float value : weight.values<float>()) {
    phase += kGoldenRatio;
    const uint32_t raised = BitCast<uint32_t>(value) + (phase >> (32 - kDroppedBits));
    *rounded++ = Narrow<Narrowed>(
        std::isfinite(value) ? BitCast<float>(raised >> kDroppedBits << kDroppedBits) : value);
  }
}

}  // namespace

Tensor RoundWithoutBias(const Tensor& weight, DType dtype, std::string_view name) {
  if (weight.dtype() != DType::kF32 || SizeOf(dtype) != 2) return weight.Cast(dtype);
  Tensor rounded(dtype, weight.shape());
  const auto phase = static_cast<uint32_t>(StableHash(name));
  if (dtype == DType::kBF16) {
    Dither<BFloat, 16>(weight, phase, static_cast<BFloat*>(rounded.data()));
  } else {
    Dither<Half, 13>(weight, phase, static_cast<Half*>(rounded.data()));
  }
  return rounded;
}

}  // namespace sluice
