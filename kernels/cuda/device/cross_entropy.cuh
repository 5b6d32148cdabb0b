// The class sums and their gradient, each in one pass over the logits.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/cuda/device/cross_entropy.h"
#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/unroll.h"

namespace sluice::cuda {

// A team's part, as elements of the logits. Teams past the last have an empty one.
struct ClassRange {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t class_zero = 0;  // Where the row's class 0 is, or would be if it were here.
  int64_t label = -1;      // Where the label's logit is, if in this part.
};

__device__ __forceinline__ ClassRange RangeOf(const ClassParts& of, int64_t team) {
  if (team >= of.teams.rows) return {};
  const int64_t row = team / of.parts;
  const int64_t part = team % of.parts;
  const int64_t longer = of.classes % of.parts;
  const int64_t first = of.start + of.classes / of.parts * part + (part < longer ? part : longer);
  const int64_t last = first + of.classes / of.parts + (part < longer ? 1 : 0);
  const int64_t zero = row * of.classes - of.start;
  const int64_t label = of.labels[row];
  return {zero + first, zero + last, zero, label >= first && label < last ? zero + label : -1};
}

// Calls visit(lanes, element) for this thread's share of the range, in rising order. Vocabularies are of any
// size, so the elements before the first aligned pack and after the last go singly.
template <int kLanes, typename Visit>
__device__ __forceinline__ void ForEachPack(const Teams& teams, const ClassRange& range, Visit visit) {
  const int64_t member = MemberOf(teams);
  const int64_t aligned = (range.begin + kLanes - 1) / kLanes * kLanes;
  const int64_t begin = aligned < range.end ? aligned : range.end;
  const int64_t end = begin + (range.end - begin) / kLanes * kLanes;
  const std::integral_constant<int, 1> single;
  for (int64_t at = range.begin + member; at < begin; at += teams.threads) visit(single, at);
  for (int64_t at = begin + member * kLanes; at < end; at += int64_t{teams.threads} * kLanes)
    visit(std::integral_constant<int, kLanes>(), at);
  for (int64_t at = end + member; at < range.end; at += teams.threads) visit(single, at);
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumClasses& args) {
  const Teams& teams = args.of.teams;
  const int64_t team = TeamOf(teams);
  const ClassRange range = RangeOf(args.of, team);
  const float lowest = Identity(Max<float>{});
  float own_top = lowest;
  float own_sum = 0;
  int64_t own_best = range.begin;
  ForEachPack<kLanes>(teams, range, [&](auto lanes, int64_t at) {
    constexpr int kCount = decltype(lanes)::value;
    const auto logits = LoadFloats<kCount>(args.of.format, args.of.logits, at);
    SLUICE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float x = logits.lane[i];
      if (!(x <= own_top) && !std::isnan(own_top)) {
        own_sum *= expf(own_top - x);
        own_top = x;
        own_best = at + i;
      }
      if (x != lowest) own_sum += expf(x - own_top);
    }
  });

  const float top = CombineTeam<Max<float>>(teams, own_top);
  const float sum = CombineTeam<Sum<float>>(teams, own_sum * expf(own_top - top));
  // The first is the greatest of the negated ones.
  const bool holds_top = own_top == top || std::isnan(own_top);
  const int64_t best = -CombineTeam<Max<int64_t>>(teams, holds_top ? -own_best : -range.end);
  if (team >= teams.rows || MemberOf(teams) != 0) return;
  args.top[team] = top;
  args.log_sum[team] = top == lowest ? 0 : logf(sum);
  args.picked[team] =
      range.label >= 0 ? LoadFloats<1>(args.of.format, args.of.logits, range.label).lane[0] : 0;
  args.best[team] = best - range.class_zero;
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
  ForEachPack<kLanes>(args.of.teams, range, [&](auto lanes, int64_t at) {
    constexpr int kCount = decltype(lanes)::value;
    auto values = LoadFloats<kCount>(args.of.format, args.of.logits, at);
    SLUICE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float& value = values.lane[i];
      value = flat ? 0 : scale * expf(value - top);
      if (at + i == best) value += at_best;
      if (at + i == range.label) value += at_label;
    }
    StoreFloats(args.of.format, args.dlogits, at, values);
  });
}

}  // namespace sluice::cuda
