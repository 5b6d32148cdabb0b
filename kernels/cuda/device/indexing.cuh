// Gather, scatter and cumsum. Each element has one writer, so they need no atomics.
#pragma once

#include "kernels/cuda/device/movement.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <int kLanes>
__device__ __forceinline__ void Run(const GatherSlices& args) {
  using I = Index<kLanes>;
  const I pack = OwnPack<kLanes>();
  if (pack >= static_cast<I>(args.slices.packs)) return;
  const auto [slice, within] = Divide(pack, args.slices.inner);
  const auto [outer, turn] = Divide(slice, args.slices.listed);
  const int64_t place = ResolveIndex(args.indices[turn], args.held);
  const I source = (outer * static_cast<I>(args.held.size) + static_cast<I>(place)) *
                   static_cast<I>(args.slices.inner.value);
  Packed<uint8_t, kLanes> bytes{};
  if (place >= 0) bytes = PacksOf<uint8_t, kLanes>(args.x)[source + within];
  PacksOf<uint8_t, kLanes>(args.y)[pack] = bytes;
}

// The first of the sorted mentions from `begin` to `end` that is not before `bound`.
template <typename MentionAt>
__device__ __forceinline__ int64_t LowerBound(MentionAt at, int64_t begin, int64_t end, Mention bound) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    const Mention other = at(middle);
    if (other.place < bound.place || (other.place == bound.place && other.turn < bound.turn)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// No two mentions are equal, so each goes after as many as are before it in all the runs.
template <int kLanes>
__device__ __forceinline__ void Run(const MergeMentions& args) {
  const int64_t index = FirstElement<kLanes>();
  if (index >= args.listed) return;
  const auto at = [&](int64_t i) {
    return args.runs != nullptr ? args.runs[i] : Mention{ResolveIndex(args.indices[i], args.held), i};
  };
  const Mention own = at(index);
  const int64_t length = args.run * MergeMentions::kFanIn;
  const int64_t first = index / length * length;
  int64_t position = first;
  for (int64_t begin = first; begin < first + length && begin < args.listed; begin += args.run) {
    const int64_t end = begin + args.run < args.listed ? begin + args.run : args.listed;
    position += LowerBound(at, begin, end, own) - begin;
  }
  args.merged[position] = own;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const ScatterSlices<T>& args) {
  using I = Index<kLanes>;
  const I pack = OwnPack<kLanes>();
  if (pack >= static_cast<I>(args.slices.packs)) return;
  const auto [slice, within] = Divide(pack, args.slices.inner);
  const auto [outer, first] = Divide(slice, args.slices.listed);
  const int64_t place = args.sorted[first].place;
  if (place < 0 || (first > 0 && args.sorted[first - 1].place == place)) return;
  // With the end known, the loads of a place that is often named need not wait for each other.
  const auto listed = static_cast<I>(args.slices.listed.value);
  const bool alone = first + 1 == listed || args.sorted[first + 1].place != place;
  const I end = alone ? first + 1
                      : LowerBound([&](int64_t i) { return args.sorted[i]; }, first, listed, {place + 1, 0});
  const auto inner = static_cast<I>(args.slices.inner.value);
  const auto* updates = PacksOf<T, kLanes>(args.updates) + (outer * listed * inner + within);
  auto* y = PacksOf<T, kLanes>(args.y);
  const I target = (outer * static_cast<I>(args.places) + static_cast<I>(place)) * inner + within;
  Pack<T, kLanes> values = y[target];
  Sweep<I>(
      first, end, 1, [&](I mention) { return updates[static_cast<I>(args.sorted[mention].turn) * inner]; },
      [&](I /*mention*/, const Pack<T, kLanes>& update) {
        for (int i = 0; i < kLanes; ++i)
          values.lane[i] = Updated(args.update, values.lane[i], update.lane[i]);
      });
  y[target] = values;
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const RunningSums<T>& args) {
  const auto& [outer, size, inner] = args.around;
  const int thread = static_cast<int>(threadIdx.x);
  const int across = kBlockThreads / args.segments;
  const int64_t line = int64_t{blockIdx.x} * across + thread % across;
  const int64_t length = (size + args.segments - 1) / args.segments;
  const int64_t begin = thread / across * length;
  // Threads past the last line have no terms, but must still reach the barrier.
  const int64_t end = line >= outer * inner ? 0 : begin + length < size ? begin + length : size;
  const int64_t first = (line / inner * size + (args.reverse ? size - 1 : 0)) * inner + line % inner;
  const int64_t step = args.reverse ? -inner : inner;

  TotalOf<T> total = 0;
  if (args.segments > 1) {
    __shared__ TotalOf<T> totals[kBlockThreads];
    for (int64_t i = begin; i < end; ++i) total += args.x[first + i * step];
    totals[thread] = total;
    __syncthreads();
    total = 0;
    for (int earlier = thread % across; earlier < thread; earlier += across) total += totals[earlier];
  }
  for (int64_t i = begin; i < end; ++i)
    args.y[first + i * step] = static_cast<T>(total += args.x[first + i * step]);
}

}  // namespace sluice::cuda
