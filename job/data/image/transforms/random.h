// The random choices for one image. The distributions are our own, since the standard library's differ
// between vendors and a resumed run must see the same pixels.
#pragma once

#include <cstdint>

#include "kernels/shared/random.h"

namespace sluice::image {

class Random {
 public:
  explicit Random(uint64_t key) : key_(key) {}

  RandomBlock<uint32_t> Bits() { return Philox(key_, counter_++); }
  double Uniform(double low, double high) { return low + (high - low) * (Bits().values[0] * 0x1p-32); }
  bool Chance(double probability) { return Uniform(0, 1) < probability; }
  // From 0 to count - 1.
  int Below(int count) { return static_cast<int>(int64_t{count} * Bits().values[0] >> 32); }
  double Normal() { return NormalBlock(key_, counter_++).values[0]; }

 private:
  uint64_t key_;
  uint64_t counter_ = 0;
};

}  // namespace sluice::image
