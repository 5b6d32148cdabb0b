#include "kernels/cpu/vector/epilogue.h"
#include "kernels/cpu/vector/operands.h"
#include "kernels/cpu/vector/stored.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// The steps of a product's depth during which one stretch of memory is fetched. To look for the end of a run
// at every step would cost a twelfth of the speed.
constexpr int64_t kStretchSteps = 32;
constexpr int kUnrolledSteps = 4;
// Those for each line that is fetched. With narrow panels, memory could not deliver one for every step.
constexpr int kFetchSteps = kPanelVectors > 2 ? 1 : 2;

// An address that moves on by `step` for each step of a product's depth.
struct Fetcher {
  uintptr_t next;
  uintptr_t step;
};

SLUICE_PORTABLE Fetcher TakeStretch(const TileProduct& product, int64_t steps) {
  Lookahead* const ahead = product.ahead;
  if (ahead == nullptr || ahead->first == ahead->count) return {reinterpret_cast<uintptr_t>(&product), 0};
  Lookahead::Region& region = ahead->regions[ahead->first];
  const Fetcher fetcher{region.next,
                        static_cast<uintptr_t>(Min(ahead->pace, kLineFloats * sizeof(float) / kFetchSteps))};
  region.next += steps * fetcher.step;
  if (region.next < region.run_end) return fetcher;
  region.run_end += region.stride;
  region.next = region.run_end - region.run;
  if (region.next == region.stop) ++ahead->first;
  return fetcher;
}

// The row of terms that the sums of row `i` are added to.
SLUICE_PORTABLE const float* Addends(const TileProduct& product, const float* first, int i) {
  return first + (product.c[i] - product.c[0]);
}

// For a panel that ends within a vector.
__attribute__((noinline)) void StoreRagged(const TileProduct& product, const float* sums,
                                           const float* addends, int64_t column) {
  const float* bias = product.epilogue.bias;
  for (int i = 0; i < product.rows; ++i) {
    const Epilogue epilogue{bias == nullptr ? nullptr : bias + column,
                            addends == nullptr ? nullptr : Addends(product, addends, i) + column,
                            product.epilogue.relu};
    Finish(sums + i * kPanelWidth, epilogue, product.b.width - column, product.c[i] + column);
  }
}

// Only AVX-512 has instructions for pairs. The tests' copy of its blocking does without them.
constexpr bool kHasPairs = kLanes == 16;

#ifdef __AVX512F__
bool MultipliesPairs() { return __builtin_cpu_supports("avx512bf16"); }

SLUICE_PORTABLE void AddPairs(Vector& sum, float left, const Vector& right) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left - Vector{}), "v"(right));
}

SLUICE_PORTABLE void StoreNarrow(const Vector& sums, BFloat* to) {
  Like<uint16_t, Vector>::Type rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(sums));
  Write(rounded, &to->bits);
}
#else
bool MultipliesPairs() { return kHasPairs; }

SLUICE_PORTABLE void AddPairs(Vector& sum, float left, const Vector& right) {
  const auto word = BitCast<uint32_t>(left);
  const auto words = BitCast<Like<uint32_t, Vector>::Type>(right);
  sum += BitCast<float>(word << 16) * BitCast<Vector>(words << 16) +
         BitCast<float>(word & 0xffff0000U) * BitCast<Vector>(words & 0xffff0000U);
}

SLUICE_PORTABLE void StoreNarrow(const Vector& sums, BFloat* to) { Write(sums, to); }
#endif

SLUICE_PORTABLE BFloat* NarrowAt(float* row, int64_t column) {
  return reinterpret_cast<BFloat*>(row) + column;
}
SLUICE_PORTABLE const BFloat* NarrowAt(const float* row, int64_t column) {
  return reinterpret_cast<const BFloat*>(row) + column;
}

__attribute__((noinline)) void StoreRaggedNarrow(const TileProduct& product, const float* sums,
                                                 int64_t column) {
  const auto [bias, residual, relu] = product.epilogue;
  for (int i = 0; i < product.rows; ++i) {
    for (int64_t at = column; at < product.b.width; ++at) {
      float sum = sums[i * kPanelWidth + at - column];
      if (bias != nullptr) sum += bias[at];
      if (residual != nullptr) sum += Read<float>(NarrowAt(Addends(product, residual, i), at));
      Write(relu && sum < 0 ? 0 : sum, NarrowAt(product.c[i], at));
    }
  }
}

// Adds so many steps of the depth, and moves `b` and `k` past them.
template <bool kPairs, int kUnrolled, int kRows, int kVectors>
SLUICE_PORTABLE void AddSteps(Vector (&sums)[kRows][kVectors], const float* const (&a)[kRows], int64_t step,
                              int64_t& k, const float*& b, int64_t steps, Fetcher ahead) {
  for (const float* const end = b + steps * kVectors * kLanes; b != end;) {
#pragma GCC unroll 4
    for (int unrolled = 0; unrolled < kUnrolled; ++unrolled, b += kVectors * kLanes, k += step) {
      // Hides how k moves, or the compiler would step a pointer for each row in place of one index.
      asm volatile("" : "+r"(k));
      if (kUnrolled > 1 && unrolled % kFetchSteps == 0) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may point at nothing.
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
        ahead.next += ahead.step * kFetchSteps;
      }
      Vector right[kVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) right[j] = Load(b + j * kLanes);
      ForEachSum<kRows, kVectors>([&](int i, int j) {
        if constexpr (kPairs) {
          AddPairs(sums[i][j], a[i][k], right[j]);
        } else {
          AddProduct(sums[i][j], a[i][k] - Vector{}, right[j]);
        }
      });
    }
  }
}

// The panels from `column` to `end`. Nearly all the time of a convolution is spent here.
template <bool kPairs, int kRows, int kVectors>
__attribute__((flatten, noinline)) void MultiplyPanels(const TileProduct& product, int64_t column,
                                                       int64_t end) {
  const float* const addends = product.accumulate ? product.c[0] : product.epilogue.residual;
  const bool apart = addends != nullptr && addends != product.c[0];
  const bool narrow = kPairs && product.narrow;
  const auto each = [](auto visit) { ForEachSum<kRows, kVectors>(visit); };
  float* c[kRows];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) c[i] = product.c[i];
  const float* panel = product.b.data + column / kPanelWidth * product.b.stride;
  for (; column < end; column += kPanelWidth, panel += product.b.stride) {
    each([&](int i, int j) {
      // For writing, since another core may hold the line. CPUs without this instruction skip it.
      if (j * kLanes % kLineFloats == 0)
        asm volatile("prefetchw %0" : : "m"(c[i][(column + j * kLanes) >> int{narrow}]));
    });
    if (apart) {
      each([&](int i, int j) {
        if (j * kLanes % kLineFloats == 0)
          __builtin_prefetch(Addends(product, addends, i) + ((column + j * kLanes) >> int{narrow}));
      });
    }
    Vector sums[kRows][kVectors] = {};
    const float* b = panel;
    for (int64_t segment = 0; segment < product.segments; ++segment) {
      const float* a[kRows];
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) a[i] = product.a[segment * kTileRows + i];
      int64_t k = 0;
      int64_t left = product.depth;
      while (left >= kUnrolledSteps) {
        const int64_t steps = Min(left & -kUnrolledSteps, kStretchSteps);
        AddSteps<kPairs, kUnrolledSteps>(sums, a, product.a_step, k, b, steps, TakeStretch(product, steps));
        left -= steps;
      }
      AddSteps<kPairs, 1>(sums, a, product.a_step, k, b, left, {});
    }

    if (product.b.width - column < kVectors * kLanes) {
      float spilled[kRows * kPanelWidth];
      each([&](int i, int j) { Store(sums[i][j], &spilled[i * kPanelWidth + j * kLanes]); });
      return narrow ? StoreRaggedNarrow(product, spilled, column)
                    : StoreRagged(product, spilled, addends, column);
    }
    if (const float* bias = product.epilogue.bias)
      each([&](int i, int j) { sums[i][j] += Load(bias + column + j * kLanes); });
    if (narrow && addends != nullptr) {
      each([&](int i, int j) {
        sums[i][j] += Load(NarrowAt(Addends(product, addends, i), column + j * kLanes));
      });
    } else if (apart) {
      each([&](int i, int j) { sums[i][j] += Load(Addends(product, addends, i) + column + j * kLanes); });
    } else if (addends != nullptr) {
      each([&](int i, int j) { sums[i][j] += Load(c[i] + column + j * kLanes); });
    }
    if (product.epilogue.relu) each([&](int i, int j) { sums[i][j] = Rectify(sums[i][j]); });
    if (narrow) {
      each([&](int i, int j) { StoreNarrow(sums[i][j], NarrowAt(c[i], column + j * kLanes)); });
    } else {
      each([&](int i, int j) { Store(sums[i][j], c[i] + column + j * kLanes); });
    }
  }
}

template <bool kPairs, int kRows, int kVectors = kPanelVectors>
void MultiplyLastPanel(const TileProduct& product, int64_t column) {
  if constexpr (kVectors > 1) {
    if (product.b.width - column <= (kVectors - 1) * kLanes)
      return MultiplyLastPanel<kPairs, kRows, kVectors - 1>(product, column);
  }
  MultiplyPanels<kPairs, kRows, kVectors>(product, column, product.b.width);
}

template <bool kPairs, int kRows = kTileRows>
void MultiplyTile(const TileProduct& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return MultiplyTile<kPairs, kRows - 1>(product);
  }
  const int64_t whole = product.b.width / kPanelWidth * kPanelWidth;
  MultiplyPanels<kPairs, kRows, kPanelVectors>(product, 0, whole);
  if (whole < product.b.width) MultiplyLastPanel<kPairs, kRows>(product, whole);
}

void Multiply(const TileProduct& product) {
  if (product.pairs) return MultiplyTile<kHasPairs>(product);
  MultiplyTile<false>(product);
}

}  // namespace

constinit const GemmLoops kGemmLoops{kPanelWidth, Pack,     PackTransposed, Gather,
                                     Multiply,    Finish,   MultiplyGroups, MultipliesPairs,
                                     PackPairs,   PairRows, WeightLoopsFor};

}  // namespace sluice::cpu::SLUICE_ISA
