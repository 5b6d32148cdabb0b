// Batch norm over a matrix of rows by channels. A thread keeps to its kLanes channels, so it works out
// their statistics once.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/norm_math.h"

namespace sluice::cuda {

__device__ __forceinline__ ChannelStats StatsOf(const GroupStatistics& group, int64_t channel) {
  return StatsFromMoments(group.moments[channel], group.moments[group.channels + channel], group.values,
                          group.eps);
}

// Calls `visit` with the offset of each of this thread's packs.
template <int kLanes, typename Visit>
__device__ __forceinline__ void ForEachPack(const Tiling& tiling, const TilePlace& place, Visit visit) {
  for (int64_t row = place.first_row; row < place.end_row; row += tiling.down) {
    visit((row * tiling.columns + place.column) * kLanes);
  }
}

// Likewise, with a loop for each format, so that no branch comes between a pack's loads.
template <int kLanes, typename Arguments, typename Visit>
__device__ __forceinline__ void ForEachPackOf(const Arguments& args, const TilePlace& place, Visit visit) {
  const auto loop = [&](FloatFormat format) {
    ForEachPack<kLanes>(args.tiling, place, [&](int64_t offset) { visit(format, offset); });
  };
  if (args.format == FloatFormat::kF32) return loop(FloatFormat::kF32);
  if (args.format == FloatFormat::kF16) return loop(FloatFormat::kF16);
  loop(FloatFormat::kBF16);
}

// Two sums for each of a thread's channels.
template <int kLanes>
struct ChannelSums {
  double first[kLanes] = {};
  double second[kLanes] = {};

  // Writes the block's totals into partials[chunk,2,C].
  __device__ __forceinline__ void Publish(const Tiling& tiling, const TilePlace& place,
                                          double* partials) const {
    const int64_t channels = tiling.columns * kLanes;
    const int64_t offset = place.chunk * 2 * channels + place.column * kLanes;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const double first_total = CombineColumn<Sum<double>>(tiling, first[i]);
      const double second_total = CombineColumn<Sum<double>>(tiling, second[i]);
      if (!place.leads) continue;
      partials[offset + i] = first_total;
      partials[offset + channels + i] = second_total;
    }
  }
};

__device__ __forceinline__ void Accumulate(bool first, float& total, double term) {
  total = static_cast<float>(first ? term : total + term);
}

template <int kLanes>
__device__ __forceinline__ void Run(const PartialMoments& args) {
  const TilePlace place = PlaceIn(args.tiling);
  ChannelSums<kLanes> sums;
  ForEachPackOf<kLanes>(args, place, [&](FloatFormat format, int64_t offset) {
    const auto x = LoadFloats<kLanes>(format, args.x, offset);
    for (int i = 0; i < kLanes; ++i) {
      const double value = x.lane[i];
      sums.first[i] += value;
      sums.second[i] += value * value;
    }
  });
  sums.Publish(args.tiling, place, args.partials);
}

template <int kLanes>
__device__ __forceinline__ void Run(const Normalize& args) {
  const TilePlace place = PlaceIn(args.tiling);
  if (!place.inside) return;
  CenteredAffine normalize[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const int64_t channel = place.column * kLanes + i;
    const ChannelStats stats = StatsOf(args.statistics, channel);
    normalize[i] = Normalizer(stats, args.gamma[channel], args.beta[channel]);
    if (!place.leads || place.chunk != 0) continue;
    Accumulate(args.first_group, args.mean_share[channel], MeanShare(stats, args.samples, args.total));
    Accumulate(args.first_group, args.variance_share[channel],
               VarianceShare(stats, args.samples, args.variance_total));
  }
  ForEachPackOf<kLanes>(args, place, [&](FloatFormat format, int64_t offset) {
    auto y = LoadFloats<kLanes>(format, args.x, offset);
    const auto residual =
        args.residual != nullptr ? LoadFloats<kLanes>(format, args.residual, offset) : Pack<float, kLanes>{};
    for (int i = 0; i < kLanes; ++i) {
      const float sum = normalize[i](y.lane[i]) + residual.lane[i];
      y.lane[i] = args.relu && sum < 0 ? 0.0F : sum;
    }
    StoreFloats(format, args.y, offset, y);
  });
}

template <int kLanes>
__device__ __forceinline__ void Run(const PartialGradientSums& args) {
  const TilePlace place = PlaceIn(args.tiling);
  CenteredAffine xhat[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (place.inside) xhat[i] = Normalizer(StatsOf(args.statistics, place.column * kLanes + i), 1, 0);
  }
  ChannelSums<kLanes> sums;
  ForEachPackOf<kLanes>(args, place, [&](FloatFormat format, int64_t offset) {
    auto dz = LoadFloats<kLanes>(format, args.dy, offset);
    const auto x = LoadFloats<kLanes>(format, args.x, offset);
    if (args.y != nullptr) {
      const auto y = LoadFloats<kLanes>(format, args.y, offset);
      const auto dy2 =
          args.dy2 != nullptr ? LoadFloats<kLanes>(format, args.dy2, offset) : Pack<float, kLanes>{};
      for (int i = 0; i < kLanes; ++i) dz.lane[i] = y.lane[i] <= 0 ? 0.0F : dz.lane[i] + dy2.lane[i];
      StoreFloats(format, args.dz, offset, dz);
    }
    for (int i = 0; i < kLanes; ++i) {
      sums.first[i] += dz.lane[i];
      sums.second[i] += dz.lane[i] * xhat[i](x.lane[i]);
    }
  });
  sums.Publish(args.tiling, place, args.partials);
}

template <int kLanes>
__device__ __forceinline__ void Run(const GradientTotals& args) {
  const TilePlace place = PlaceIn(args.tiling);
  double total = 0;
  ForEachPack<kLanes>(args.tiling, place, [&](int64_t offset) { total += args.partials[offset]; });
  total = CombineColumn<Sum<double>>(args.tiling, total);
  if (!place.leads) return;
  args.sums[place.column] = static_cast<float>(total);
  const int64_t channels = args.tiling.columns / 2;
  Accumulate(args.first_group,
             place.column < channels ? args.dbeta[place.column] : args.dgamma[place.column - channels],
             total);
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeGradient& args) {
  const TilePlace place = PlaceIn(args.tiling);
  if (!place.inside) return;
  InputGradient gradient[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const int64_t channel = place.column * kLanes + i;
    gradient[i] = InputGradientOf(StatsOf(args.statistics, channel), args.gamma[channel], args.sums[channel],
                                  args.sums[args.statistics.channels + channel]);
  }
  ForEachPackOf<kLanes>(args, place, [&](FloatFormat format, int64_t offset) {
    auto dx = LoadFloats<kLanes>(format, args.dz, offset);
    const auto x = LoadFloats<kLanes>(format, args.x, offset);
    for (int i = 0; i < kLanes; ++i)
      dx.lane[i] = dx.lane[i] * gradient[i].dz_scale + gradient[i].of_x(x.lane[i]);
    StoreFloats(format, args.dx, offset, dx);
  });
}

}  // namespace sluice::cuda
