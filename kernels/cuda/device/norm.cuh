// Layer norm and RMS norm. A row is read three times, but comes from the cache after the first.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/norm.h"
#include "kernels/cuda/device/reduce.cuh"

namespace sluice::cuda {

// The columns of one row that a thread takes: the same in every pass, so that it may write over its inputs.
struct RowPlace {
  int64_t offset;  // Of the row.
  int64_t first;
  int64_t step;
  int64_t end;  // Teams past the last row have no columns, but must still reach every barrier.
};

template <int kLanes>
__device__ __forceinline__ RowPlace PlaceInRow(const NormRows& rows, int64_t row) {
  return {row * rows.norm.width, int64_t{MemberOf(rows.teams)} * kLanes, int64_t{rows.teams.threads} * kLanes,
          row < rows.teams.rows ? rows.norm.width : 0};
}

// Without dy, it leaves out the sums of dxhat.
template <int kLanes>
__device__ __forceinline__ RowSums SumRow(const NormRows& rows, const RowPlace& place, const void* dy) {
  const auto total = [&](float term) { return CombineTeam<Sum<float>>(rows.teams, term); };
  RowSums sums;
  if (rows.norm.centered) {
    float sum = 0;
    for (int64_t column = place.first; column < place.end; column += place.step) {
      const auto x = LoadFloats<kLanes>(rows.format, rows.x, place.offset + column);
      for (int i = 0; i < kLanes; ++i) sum += x.lane[i];
    }
    sums.center = total(sum) / static_cast<float>(rows.norm.width);
  }
  for (int64_t column = place.first; column < place.end; column += place.step) {
    const auto x = LoadFloats<kLanes>(rows.format, rows.x, place.offset + column);
    const auto incoming =
        dy != nullptr ? LoadFloats<kLanes>(rows.format, dy, place.offset + column) : Pack<float, kLanes>{};
    const auto gamma = Load<kLanes>(rows.gamma + column);
    for (int i = 0; i < kLanes; ++i) {
      const float d = x.lane[i] - sums.center;
      const float dxhat = incoming.lane[i] * gamma.lane[i];
      sums.d += d;
      sums.d_squared += d * d;
      sums.dxhat += dxhat;
      sums.dxhat_d += dxhat * d;
    }
  }
  if (dy == nullptr) return {sums.center, total(sums.d), total(sums.d_squared)};
  return {sums.center, total(sums.d), total(sums.d_squared), total(sums.dxhat), total(sums.dxhat_d)};
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeRows& args) {
  const NormRows& rows = args.rows;
  const RowPlace place = PlaceInRow<kLanes>(rows, TeamOf(rows.teams));
  const CenteredAffine xhat = RowNormalizer(rows.norm, SumRow<kLanes>(rows, place, nullptr));
  for (int64_t column = place.first; column < place.end; column += place.step) {
    auto y = LoadFloats<kLanes>(rows.format, rows.x, place.offset + column);
    const auto gamma = Load<kLanes>(rows.gamma + column);
    const auto beta = Load<kLanes>(args.beta + column);
    for (int i = 0; i < kLanes; ++i) y.lane[i] = xhat(y.lane[i]) * gamma.lane[i] + beta.lane[i];
    StoreFloats(rows.format, args.y, place.offset + column, y);
  }
}

template <int kLanes>
__device__ __forceinline__ void DifferentiateRow(const NormalizeRowsGradient& args, const RowPlace& place,
                                                 int64_t sums_offset) {
  const NormRows& rows = args.rows;
  const RowGradient gradient = RowGradientOf(rows.norm, SumRow<kLanes>(rows, place, args.dy));
  for (int64_t column = place.first; column < place.end; column += place.step) {
    const auto x = LoadFloats<kLanes>(rows.format, rows.x, place.offset + column);
    const auto dy = LoadFloats<kLanes>(rows.format, args.dy, place.offset + column);
    const auto gamma = Load<kLanes>(rows.gamma + column);
    auto dgamma = Load<kLanes>(args.dgamma + sums_offset + column);
    auto dbeta = Load<kLanes>(args.dbeta + sums_offset + column);
    Pack<float, kLanes> dx;
    for (int i = 0; i < kLanes; ++i) {
      dgamma.lane[i] += dy.lane[i] * gradient.xhat(x.lane[i]);
      dbeta.lane[i] += dy.lane[i];
      dx.lane[i] = gradient.Dx(dy.lane[i] * gamma.lane[i], x.lane[i]);
    }
    Store(args.dgamma + sums_offset + column, dgamma);
    Store(args.dbeta + sums_offset + column, dbeta);
    StoreFloats(rows.format, args.dx, place.offset + column, dx);
  }
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeRowsGradient& args) {
  const NormRows& rows = args.rows;
  const int64_t team = TeamOf(rows.teams);
  const RowPlace sums = PlaceInRow<kLanes>(rows, team);
  for (int64_t column = sums.first; column < rows.norm.width; column += sums.step) {
    Store(args.dgamma + sums.offset + column, Pack<float, kLanes>{});
    Store(args.dbeta + sums.offset + column, Pack<float, kLanes>{});
  }
  for (int64_t done = 0; done < rows.teams.rows; done += rows.teams.count)
    DifferentiateRow<kLanes>(args, PlaceInRow<kLanes>(rows, done + team), sums.offset);
}

}  // namespace sluice::cuda
