// Which pixel nearest upsampling reads.
#pragma once

#include <cstdint>

#include "core/base/portable.h"

namespace sluice {

struct NearestAxis {
  int64_t sources = 0;
  int64_t targets = 0;
  float step = 0;

  // By the step and not the sizes alone: a scale of 2.1 also makes 8 pixels of 4.
  constexpr bool doubles() const { return step == 0.5F && targets == 2 * sources; }
};

// In memory the images are [planes, height, width, depth]. The depth is the channels if they come last,
// else 1.
struct NearestGeometry {
  int64_t planes = 0;
  NearestAxis y;
  NearestAxis x;
  int64_t depth = 0;

  constexpr bool doubles() const { return y.doubles() && x.doubles(); }
};

SLUICE_PORTABLE int64_t SourceOf(const NearestAxis& axis, int64_t target) {
  const auto source = static_cast<int64_t>(static_cast<float>(target) * axis.step);
  return source < axis.sources ? source : axis.sources - 1;
}

// The first target that reads `source` or a later one; `targets` if none does.
SLUICE_PORTABLE int64_t FirstTargetFrom(const NearestAxis& axis, int64_t source) {
  if (source >= axis.sources) return axis.targets;
  // An estimate, then set right against SourceOf, whose rounding is what counts.
  auto target = static_cast<int64_t>(static_cast<float>(source) / axis.step);
  if (target > axis.targets) target = axis.targets;
  while (target > 0 && SourceOf(axis, target - 1) >= source) --target;
  while (target < axis.targets && SourceOf(axis, target) < source) ++target;
  return target;
}

struct KernelSpec;

// For upsampling, or with `gradient` for its gradient. Host code only.
NearestGeometry NearestGeometryOf(const KernelSpec& spec, bool gradient);

}  // namespace sluice
