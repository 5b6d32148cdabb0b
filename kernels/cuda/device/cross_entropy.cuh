// The class sums and their gradient, each in one pass over the logits.
#pragma once

#include <cmath>

#include "kernels/cuda/device/cross_entropy.h"
#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/shared/unroll.h"

namespace sluice::cuda {

// A team's part, as elements of the logits. Teams past the last have an empty one.
struct ClassRange {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t class_zero = 0;  // Where the row's class 0 is, or would be if it were here.
  int64_t label = -1;      // Where the label's logit is, if in this part.
  int64_t padded_end = 0;  // A row's last part has its padding.
};

__device__ __forceinline__ ClassRange RangeOf(const ClassParts& of, int64_t team) {
  if (team >= of.teams.rows) return {};
  const auto division = Divide(static_cast<uint64_t>(team), of.parts);
  const auto row = static_cast<int64_t>(division.quotient);
  const auto part = static_cast<int64_t>(division.remainder);
  const int64_t first = of.start + of.share * part + (part < of.longer ? part : of.longer);
  const int64_t last = first + of.share + (part < of.longer ? 1 : 0);
  const int64_t zero = row * of.pitch - of.start;
  const int64_t label = of.labels[row];
  const bool ends_row = division.remainder + 1 == of.parts.value;
  return {zero + first, zero + last, zero, label >= first && label < last ? zero + label : -1,
          ends_row ? (row + 1) * of.pitch : zero + last};
}

// Calls visit(element, logits) for this thread's packs of the range, in rising order. Vocabularies are of any
// size, so the elements before the first aligned pack and after the last go singly.
template <typename T, int kLanes, typename Visit>
__device__ __forceinline__ void ForEachPack(const ClassParts& of, const ClassRange& range, Visit visit) {
  using I = Index<kLanes>;
  const int member = MemberOf(of.teams);
  const int64_t aligned = (range.begin + kLanes - 1) & -kLanes;
  const int64_t begin = aligned < range.end ? aligned : range.end;
  const auto count = static_cast<I>((range.end - begin) / kLanes);
  const auto singly = [&](int64_t first, int64_t end) {
#pragma unroll 1
    for (int64_t at = first + member; kLanes > 1 && at < end; at += of.teams.threads)
      visit(at, WidenPack<T, 1>(PacksOf<T, 1>(of.logits)[at]));
  };
  singly(range.begin, begin);
  const auto* packs = PacksOf<T, kLanes>(of.logits) + begin / kLanes;
  Sweep<I>(
      member, count, of.teams.threads, [&](I pack) { return packs[pack]; },
      [&](I pack, const auto& stored) {
        visit(begin + static_cast<int64_t>(pack) * kLanes, WidenPack<T, kLanes>(stored));
      });
  singly(begin + static_cast<int64_t>(count) * kLanes, range.end);
}

// Half of expf's instructions. It loses digits only where the result is too small to count in a sum.
__device__ __forceinline__ float Exp(float x) { return exp2f(x * 1.44269504F); }

// A thread's sum is of exp(logit - top), and is scaled down once for each pack whose maximum is a new top.
struct RunningTop {
  float top = Identity(Max<float>{});
  float sum = 0;
  int64_t pack = 0;  // Where the first pack with the top begins.

  template <int kCount>
  __device__ __forceinline__ void Add(int64_t at, const Pack<float, kCount>& logits) {
    float most = logits.lane[0];
    for (int i = 1; i < kCount; ++i) most = Combine(Max<float>{}, most, logits.lane[i]);
    if (!(most <= top) && !std::isnan(top)) {
      sum *= expf(top - most);
      top = most;
      pack = at;
    }
    const float base = top == Identity(Max<float>{}) ? 0 : top;
    for (int i = 0; i < kCount; ++i) sum += Exp(logits.lane[i] - base);
  }
};

template <typename T, int kLanes>
__device__ __forceinline__ void SumClassesOf(const SumClasses& args) {
  const Teams& teams = args.of.teams;
  const int64_t team = TeamOf(teams);
  const ClassRange range = RangeOf(args.of, team);
  RunningTop own{.pack = range.begin};
  ForEachPack<T, kLanes>(args.of, range, [&](int64_t at, const auto& logits) { own.Add(at, logits); });

  const float top = CombineTeam<Max<float>>(teams, own.top);
  const float sum = CombineTeam<Sum<float>>(teams, own.sum * expf(own.top - top));
  // The first is the greatest of the negated ones.
  const bool holds_top = own.top == top || std::isnan(own.top);
  int64_t best = -CombineTeam<Max<int64_t>>(teams, holds_top ? -own.pack : -range.end);
  if (team >= teams.rows || MemberOf(teams) != 0) return;
  const auto logit = [&](int64_t at) { return WidenPack<T, 1>(PacksOf<T, 1>(args.of.logits)[at]).lane[0]; };
  const bool none = top == Identity(Max<float>{});
  while (!none && logit(best) != top && !std::isnan(logit(best))) ++best;
  args.top[team] = top;
  args.log_sum[team] = none ? 0 : logf(sum);
  args.picked[team] = range.label >= 0 ? logit(range.label) : 0;
  args.best[team] = best - range.class_zero;
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumClasses& args) {
  WithPackedElement<kLanes>(args.of.format, [&]<typename T>(T) { SumClassesOf<T, kLanes>(args); });
}

// If the element `at` is in the pack that begins at `first`.
template <int kCount>
__device__ __forceinline__ void AddAt(Pack<float, kCount>& values, int64_t first, int64_t at, float term) {
  if (static_cast<uint64_t>(at - first) >= kCount) return;
  const auto lane = static_cast<int>(at - first);
  SLUICE_UNROLL
  for (int i = 0; i < kCount; ++i) values.lane[i] += i == lane ? term : 0;
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumClassesGradient& args) {
  const int64_t team = TeamOf(args.of.teams);
  if (team >= args.of.teams.rows) return;
  const ClassRange range = RangeOf(args.of, team);
  const int64_t best = range.class_zero + args.best[team];
  const float top = args.top[team];
  const float dlog_sum = args.dlog_sum[team];
  const bool flat = dlog_sum == 0 || top == Identity(Max<float>{});
  const float scale = dlog_sum * expf(-args.log_sum[team]);
  const float at_best = args.dtop[team] - dlog_sum;
  const float at_label = args.dpicked[team];
  WithPackedElement<kLanes>(args.of.format, [&]<typename T>(T) {
    ForEachPack<T, kLanes>(args.of, range, [&]<int kCount>(int64_t at, Pack<float, kCount> values) {
      for (float& value : values.lane) value = flat ? 0 : scale * Exp(value - top);
      AddAt(values, at, best, at_best);
      AddAt(values, at, range.label, at_label);
      PacksOf<T, kCount>(args.dlogits)[static_cast<uint64_t>(at) / kCount] = NarrowPack<T>(values);
    });
#pragma unroll 1
    for (int64_t at = range.end + MemberOf(args.of.teams); at < range.padded_end; at += args.of.teams.threads)
      PacksOf<T, 1>(args.dlogits)[at] = {};
  });
}

}  // namespace sluice::cuda
