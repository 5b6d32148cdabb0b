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
  const int64_t place = ResolveIndex(args.indices[slice % args.listed], size);
  Pack<Word, kLanes> words{};
  if (place >= 0) words = Load<kLanes>(args.x + (slice / args.listed * size + place) * inner + index % inner);
  Store(args.y + index, words);
}

template <int kLanes, typename T>
__device__ __forceinline__ void Run(const ScatterSlices<T>& args) {
  const auto& [outer, size, inner] = args.around;
  const int64_t index = FirstElement<kLanes>();
  if (index >= outer * args.stripes * inner) return;
  const int64_t stripe = index / inner % args.stripes;
  const int64_t block = index / inner / args.stripes;
  const T* updates = args.updates + block * args.listed * inner + index % inner;
  T* y = args.y + block * size * inner + index % inner;
  for (int64_t i = 0; i < args.listed; ++i) {
    const int64_t place = ResolveIndex(args.indices[i], size);
    if (place >= 0 && (place & (args.stripes - 1)) == stripe)
      y[place * inner] = Updated(args.update, y[place * inner], updates[i * inner]);
  }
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
