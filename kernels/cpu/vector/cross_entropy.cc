#include "kernels/cpu/vector/cross_entropy_loops.h"
#include "kernels/cpu/vector/functions.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr float kLowest = -__builtin_inff();

float Greatest(const float* x, int64_t count) {
  Vector tops = Vector{} + kLowest;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector next = Load(x + i);
    tops = next > tops ? next : tops;
  }
  float top = kLowest;
  for (; i < count; ++i) top = x[i] > top ? x[i] : top;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  return top;
}

float SumExp(const float* x, int64_t count, float top) {
  Vector sums{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(x + i + kLogitsPerRun);
    sums += DecayingExp(Load(x + i) - top);
  }
  const Vector last = DecayingExp(LoadFirst(x + i, count - i) - top);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane] + (lane < count - i ? last[lane] : 0);
  return sum;
}

void ScaledExp(const float* x, int64_t count, float top, float scale, float* y) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(x + i + kLogitsPerRun);
    Store(DecayingExp(Load(x + i) - top) * scale, y + i);
  }
  StoreFirst(DecayingExp(LoadFirst(x + i, count - i) - top) * scale, count - i, y + i);
}

}  // namespace

constinit const CrossEntropyLoops kCrossEntropyLoops{Greatest, SumExp, ScaledExp};

}  // namespace sluice::cpu::SLUICE_ISA
