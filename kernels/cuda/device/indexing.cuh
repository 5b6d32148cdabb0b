// Gather, scatter and cumsum. Each element has one writer, so they need no atomics.
#pragma once

#include "kernels/cuda/device/movement.h"
#include "kernels/cuda/device/threads.cuh"

namespace sluice::cuda {

template <int kLanes, typename Word>
__device__ __forceinline__ void Run(const GatherSlices<Word>& args) {
  const auto& [outer, size, inner] = args.around;
  const int64_t index = FirstElement<kLanes>();
  if (index >= outer * args.listed * inner) return;
  const int64_t slice = index / inner;
  const int64_t place = ResolveIndex(args.indices[slice % args.listed], args.held);
  Pack<Word, kLanes> words{};
  if (place >= 0) words = Load<kLanes>(args.x + (slice / args.listed * size + place) * inner + index % inner);
  Store(args.y + index, words);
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
  const auto& [outer, size, inner] = args.around;
  const int64_t index = FirstElement<kLanes>();
  if (index >= outer * args.listed * inner) return;
  const int64_t first = index / inner % args.listed;
  const int64_t place = args.sorted[first].place;
  if (place < 0 || (first > 0 && args.sorted[first - 1].place == place)) return;
  // With the end known, the loads of a place that is often named need not wait for each other.
  const int64_t end =
      LowerBound([&](int64_t i) { return args.sorted[i]; }, first, args.listed, {place + 1, 0});
  const int64_t block = index / inner / args.listed;
  const T* updates = args.updates + block * args.listed * inner + index % inner;
  T* y = args.y + (block * size + place) * inner + index % inner;
  T value = *y;
  for (int64_t i = first; i < end; ++i)
    value = Updated(args.update, value, updates[args.sorted[i].turn * inner]);
  *y = value;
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
