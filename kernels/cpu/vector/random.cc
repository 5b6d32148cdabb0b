#include "kernels/shared/random.h"

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using Counters = uint64_t __attribute__((vector_size(sizeof(Vector))));
constexpr int kCounters = kLanes / 2;
constexpr int kBlocksAtOnce = 64;

// The compiler does not find this instruction by itself.
SLUICE_PORTABLE Counters MultiplyLowHalves(uint64_t factor, Counters words) {
#ifdef __AVX2__
  asm("vpmuludq %2, %1, %0" : "=v"(words) : "v"(words), "v"(factor + Counters{}));
  return words;
#else
  return (words & UINT32_MAX) * factor;
#endif
}

// At most kBlocksAtOnce.
template <bool kNormal>
__attribute__((flatten)) void FillRandomBlocks(uint64_t key, uint64_t first, int64_t count, float* out) {
  uint64_t bits[kRandomBlock][kBlocksAtOnce];
  Counters counters;
  for (int i = 0; i < kCounters; ++i) counters[i] = first + i;
  for (int64_t i = 0; i < count; i += kCounters, counters += kCounters) {
    const RandomBlock<Counters> words =
        PhiloxRounds(key, counters, counters >> 32,
                     [](uint64_t factor, Counters x) { return MultiplyLowHalves(factor, x); });
#pragma GCC unroll 4
    for (int j = 0; j < kRandomBlock; ++j) memcpy(&bits[j][i], &words.values[j], sizeof(Counters));
  }
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kRandomBlock; j += 2) {
      const auto one = static_cast<uint32_t>(bits[j][i]);
      const auto other = static_cast<uint32_t>(bits[j + 1][i]);
      float* pair = out + i * kRandomBlock + j;
      if constexpr (kNormal) {
        random_internal::NormalPair(one, other, pair[0], pair[1]);
      } else {
        pair[0] = random_internal::Unit(one);
        pair[1] = random_internal::Unit(other);
      }
    }
  }
}

}  // namespace

void FillRandom(uint64_t key, bool normal, int64_t first, int64_t step, int64_t count, float* out) {
  for (int64_t i = 0; i < count;) {
    const int64_t index = first + i * step;
    const int64_t blocks =
        step == 1 && index % kRandomBlock == 0 ? Min((count - i) / kRandomBlock, kBlocksAtOnce) : 0;
    if (blocks == 0) {
      out[i++] = RandomValue(key, index, normal);
    } else {
      (normal ? FillRandomBlocks<true> : FillRandomBlocks<false>)(key, index / kRandomBlock, blocks, out + i);
      i += blocks * kRandomBlock;
    }
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
