// Products whose channels form small groups. Some channels are done for all rows before the next, so that
// neighbouring rows find their operands in the first-level cache.
#include "kernels/cpu/vector/epilogue.h"
#include "kernels/cpu/vector/operands.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

enum class Form : uint8_t { kLanes, kGroups, kInputsApart };

// Each lane is a group. It reads `lanes` of each vector.
template <int kVectors>
SLUICE_PORTABLE void SumLanes(const GroupProduct& product, int64_t row, int64_t at, int64_t lanes,
                              Vector (&sums)[kTileRows][kVectors]) {
  const float* const* a = product.a + row;
  for (int64_t k = 0; k < product.depth; ++k, a += product.a_pitch) {
    Vector right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = LoadFirst(product.b[k] + at + j * kLanes, lanes);
    ForEachSum<kTileRows, kVectors>(
        [&](int i, int j) { sums[i][j] += LoadFirst(a[i] + at + j * kLanes, lanes) * right[j]; });
  }
}

template <int kRows, int kVectors, typename Left>
SLUICE_PORTABLE void AddOuterProduct(Left left, const float* b, Vector (&sums)[kRows][kVectors]) {
  Vector right[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) right[j] = Load(b + j * kLanes);
  ForEachSum<kRows, kVectors>([&](int i, int j) { AddProduct(sums[i][j], left(i) - Vector{}, right[j]); });
}

// In these two, all the vectors are of one group.
template <int kVectors>
SLUICE_PORTABLE void SumGroup(const GroupProduct& product, int64_t row, int64_t at, int64_t first,
                              Vector (&sums)[kTileRows][kVectors]) {
  for (int64_t k = 0; k < product.depth; ++k) {
    const float* a[kTileRows];
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) a[i] = product.a[k * product.a_pitch + row + i];
    const float* b = product.b[k] + at;
    for (int64_t m = first; m < first + product.group_inputs; ++m, b += product.channels)
      AddOuterProduct([&](int i) { return a[i][m]; }, b, sums);
  }
}

template <int kVectors>
SLUICE_PORTABLE void SumInputsApart(const GroupProduct& product, int64_t row, int64_t at, int64_t first,
                                    Vector (&sums)[kGroupTileRows][kVectors]) {
  const float* const* a = product.a + row / product.group_inputs;
  first += row % product.group_inputs;
  for (int64_t k = 0; k < product.depth; ++k, a += product.a_pitch)
    AddOuterProduct([inputs = *a + first](int i) { return inputs[i]; }, product.b[k] + at, sums);
}

SLUICE_PORTABLE Epilogue EpilogueOfRow(const GroupProduct& product, int64_t row) {
  Epilogue epilogue = product.epilogue;
  if (epilogue.residual != nullptr) epilogue.residual += product.c[row] - product.c[0];
  return epilogue;
}

SLUICE_PORTABLE void Fetch(uintptr_t& next, int64_t bytes) {
  constexpr int64_t kLineBytes = kLineFloats * sizeof(float);
  for (int64_t i = 0; i < bytes; i += kLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may point at nothing.
    __builtin_prefetch(reinterpret_cast<const void*>(next + i), 0, 2);
  }
  next += bytes;
}

// kVectors vectors of channels from `at` on, whose inputs begin at `first`.
template <Form kForm, int kVectors>
__attribute__((flatten, noinline)) void MultiplyVectors(GroupProduct& product, int64_t at, int64_t first) {
  constexpr int kRows = kForm == Form::kInputsApart ? kGroupTileRows : kTileRows;
  const auto each = [](auto visit) { ForEachSum<kRows, kVectors>(visit); };
  const auto [bias, residual, relu] = product.epilogue;
  for (int64_t row = 0; row < product.rows; row += kRows) {
    for (FetchedRun& run : product.ahead) Fetch(run.next, run.bytes * kRows * kVectors * kLanes / kFetchUnit);
    Vector sums[kRows][kVectors] = {};
    if constexpr (kForm == Form::kLanes) SumLanes(product, row, at, kLanes, sums);
    if constexpr (kForm == Form::kGroups) SumGroup(product, row, at, first, sums);
    if constexpr (kForm == Form::kInputsApart) SumInputsApart(product, row, at, first, sums);
    float* c[kRows];
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) c[i] = product.c[row + i] + at;
    if (bias != nullptr) each([&](int i, int j) { sums[i][j] += Load(bias + at + j * kLanes); });
    if (residual != nullptr)
      each([&](int i, int j) { sums[i][j] += Load(residual + (c[i] - product.c[0]) + j * kLanes); });
    if (relu) each([&](int i, int j) { sums[i][j] = Rectify(sums[i][j]); });
    each([&](int i, int j) { Store(sums[i][j], c[i] + j * kLanes); });
  }
}

// Fewer channels than a vector. It reads the last whole one if it can, which is far quicker.
__attribute__((flatten, noinline)) void MultiplyLastLanes(const GroupProduct& product, int64_t at) {
  const int64_t first = Max(product.channels - kLanes, 0);
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    Vector sums[kTileRows][1] = {};
    at == 0 ? SumLanes(product, row, 0, product.channels, sums) : SumLanes(product, row, first, kLanes, sums);
    for (int i = 0; i < Min(kTileRows, product.rows - row); ++i) {
      float lanes[2 * kLanes] = {};
      Store(sums[i][0], lanes);
      StoreFinished(Load(lanes + at - first), EpilogueOfRow(product, row + i), at, product.channels - at,
                    product.c[row + i]);
    }
  }
}

// Takes as many vectors at once as it can. Returns where it stopped.
template <Form kForm, int kVectors = kPanelVectors>
int64_t MultiplyChannels(GroupProduct& product, int64_t at, int64_t end, int64_t first) {
  for (; at + kVectors * kLanes <= end; at += kVectors * kLanes)
    MultiplyVectors<kForm, kVectors>(product, at, first);
  if constexpr (kVectors > 1) return MultiplyChannels<kForm, kVectors / 2>(product, at, end, first);
  return at;
}

}  // namespace

void MultiplyGroups(GroupProduct& product) {
  if (product.group_channels == 1) {
    const int64_t at = MultiplyChannels<Form::kLanes>(product, 0, product.channels, 0);
    if (at < product.channels) MultiplyLastLanes(product, at);
    return;
  }
  const auto multiply =
      product.inputs_apart ? MultiplyChannels<Form::kInputsApart> : MultiplyChannels<Form::kGroups>;
  for (int64_t at = 0, first = 0; at < product.channels; first += product.group_inputs)
    at = multiply(product, at, at + product.group_channels, first);
}

}  // namespace sluice::cpu::SLUICE_ISA
