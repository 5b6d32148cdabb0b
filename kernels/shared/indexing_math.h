// The arithmetic of gather, scatter, cumsum and the CPU's reductions, for host and device code.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/base/portable.h"

namespace sluice {

// A dense tensor of any layout, as a row-major [outer,size,inner] around one of its axes.
struct AroundAxis {
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;
};

// The `size` places from `start` on that are here, of an indexed axis that has `whole`.
struct HeldPlaces {
  int64_t start = 0;
  int64_t size = 0;
  int64_t whole = 0;
};

// Which of the places here an index names, or -1.
SLUICE_PORTABLE int64_t ResolveIndex(int64_t index, const HeldPlaces& held) {
  const uint64_t place = static_cast<uint64_t>(index < 0 ? index + held.whole : index) - held.start;
  return place < static_cast<uint64_t>(held.size) ? static_cast<int64_t>(place) : -1;
}

// What long sums of T are kept in: floats get more digits, and integers wrap.
template <typename T>
using TotalOf = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;

// ops::Combine, whose header device code cannot include.
enum class Update : uint8_t { kAssign, kAdd, kMul, kMax, kMin };

template <typename T>
SLUICE_PORTABLE T Updated(Update how, T old, T update) {
  using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T, uint64_t>;
  if (how == Update::kAssign) return update;
  if (how == Update::kAdd) return static_cast<T>(static_cast<Wrapping>(old) + static_cast<Wrapping>(update));
  if (how == Update::kMul) return static_cast<T>(static_cast<Wrapping>(old) * static_cast<Wrapping>(update));
  // In two steps, since the first is then one instruction and not a branch.
  const T better = (how == Update::kMax ? update > old : update < old) ? update : old;
  return update == update ? better : update;  // NOLINT(misc-redundant-expression): false of a NaN.
}

}  // namespace sluice
