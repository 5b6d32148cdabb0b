#include "job/checkpoint/soundness.h"

#include <cmath>

#include "job/io/mapped_pages.h"

namespace sluice::checkpoint {
namespace {

template <typename Predicate>
bool HasValue(const Tensor& tensor, Predicate predicate) {
  if (!IsFloat(tensor.dtype())) return false;
  // No early exit: nearly every tensor is read to its end anyway.
  int found = 0;
  VisitInPieces(tensor, [&](int64_t /*first*/, const Tensor& rows) {
    const Tensor floats = rows.Cast(DType::kF32);
    int here = 0;
    for (const float value : floats.values<float>()) here |= predicate(value) ? 1 : 0;
    found |= here;
  });
  return found != 0;
}

}  // namespace

bool HasDiverged(const Tensor& tensor, const Initializer& initializer) {
  if (!HasValue(tensor, [](float value) { return !std::isfinite(value); })) return false;
  return HasValue(tensor, [](float value) { return std::isnan(value); }) ||
         !(std::isinf(initializer.offset) ||
           HasValue(initializer.values, [](float value) { return std::isinf(value); }));
}

}  // namespace sluice::checkpoint
