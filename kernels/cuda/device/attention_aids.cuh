// What cuDNN's attention needs for dropout, and for masks that are no band.
#pragma once

#include <cmath>

#include "kernels/cuda/device/attention_aids.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <int kLanes>
__device__ __forceinline__ void Run(const SeedAttention& operands) {
  if (threadIdx.x != 0) return;
  const AttentionDropout& dropout = operands.geometry.dropout;
  *operands.seed = KeyAtStep(operands.geometry.DropoutKey(operands.step),
                             dropout.first_sample * dropout.all_heads + dropout.first_head);
  *operands.seed_offset = 0;
}

template <int kLanes>
__device__ __forceinline__ void Run(const WriteAttentionBias& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const AttentionMasks& masks = operands.masks;
  const int64_t row = FirstElement<1>() / kWarpThreads;
  if (row >= geometry.samples * geometry.queries) return;
  const int lane = static_cast<int>(threadIdx.x) % kWarpThreads;
  const int64_t sample = row / geometry.queries;
  const int64_t query = row % geometry.queries;
  const auto keys = geometry.KeysSeenBy({query, query + 1}, geometry.FirstPosition(masks, sample));
  const bool segments = masks.key_segments != nullptr;
  const int64_t segment = segments ? masks.query_segments[row] : 0;
  const uint16_t minus_infinity = operands.format == FloatFormat::kF16 ? 0xFC00 : 0xFF80;
  uint16_t* bias = static_cast<uint16_t*>(operands.bias) + row * geometry.keys;
  int sighted = 0;
  Sweep<int64_t>(
      lane, geometry.keys, kWarpThreads,
      [&](int64_t key) -> bool {
        return key >= keys.begin && key < keys.end &&
               (!segments || masks.key_segments[sample * geometry.keys + key] == segment);
      },
      [&](int64_t key, bool seen) {
        bias[key] = seen ? 0 : minus_infinity;
        sighted |= seen ? 1 : 0;
      });
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
    sighted |= __shfl_xor_sync(~0U, sighted, distance);
  if (operands.blind != nullptr) {
    if (lane == 0) operands.blind[row] = sighted == 0 ? 1 : 0;
    return;
  }
  for (int64_t head = lane; head < geometry.heads; head += kWarpThreads) {
    const int64_t index = (sample * geometry.heads + head) * geometry.queries + query;
    operands.finite_log_sums[index] = sighted == 0 ? 0 : operands.log_sums[index];
  }
}

template <int kLanes>
__device__ __forceinline__ void Run(const ClearBlindQueries& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t row = FirstElement<1>() / kWarpThreads;
  if (row >= geometry.samples * geometry.queries || operands.blind[row] == 0) return;
  const int lane = static_cast<int>(threadIdx.x) % kWarpThreads;
  const int64_t sample = row / geometry.queries;
  const int64_t query = row % geometry.queries;
  for (int64_t head = 0; head < geometry.heads; ++head) {
    uint16_t* y = static_cast<uint16_t*>(operands.y.data) + operands.y.strides.Offset(sample, head, query);
    for (int64_t column = lane; column < geometry.size; column += kWarpThreads) y[column] = 0;
    if (lane == 0) operands.log_sums[(sample * geometry.heads + head) * geometry.queries + query] = -INFINITY;
  }
}

template <int kLanes>
__device__ __forceinline__ void Run(const CopySeenKeys& operands) {
  const AttentionGeometry& geometry = operands.geometry;
  const int64_t key_heads = geometry.heads / geometry.group;
  const int64_t element = FirstElement<kWideHalves>();
  const int64_t row = element / geometry.size;
  const int64_t key = row % geometry.keys;
  const int64_t head = row / geometry.keys % key_heads;
  const int64_t sample = row / geometry.keys / key_heads;
  if (sample >= geometry.samples) return;
  const auto seen =
      geometry.KeysSeenBy({0, geometry.queries}, geometry.FirstPosition(operands.masks, sample));
  const auto copy = [&](const Heads& from, void* to) {
    const int64_t offset = from.strides.Offset(sample, head, key) + element % geometry.size;
    Packed<uint16_t, kWideHalves> pack = {};
    if (key >= seen.begin && key < seen.end)
      pack = Load<uint16_t, kWideHalves>(from.data, offset / kWideHalves);
    PacksOf<uint16_t, kWideHalves>(to)[element / kWideHalves] = pack;
  };
  copy(operands.k, operands.seen_keys);
  copy(operands.v, operands.seen_values);
}

}  // namespace sluice::cuda
