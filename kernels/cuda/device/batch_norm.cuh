// Batch norm over a matrix of rows by channels. A thread keeps to one pack of channels, and its loop is all
// in f32. What needs f64 is worked out once for each of a block's channels.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/norm_math.h"

namespace sluice::cuda {

// Calls use(pack, load(pack)) for each of this thread's packs.
template <typename I, typename Load, typename Use>
__device__ __forceinline__ void ForEachPack(const Tiling& tiling, const TilePlace<I>& place, Load load,
                                            Use use) {
  const auto at = [&](I row) { return row * static_cast<I>(tiling.columns) + place.column; };
  Sweep<I>(
      place.first_row, place.end_row, tiling.down, [&](I row) { return load(at(row)); },
      [&](I row, const auto& loaded) { use(at(row), loaded); });
}

// What compute(channel, its statistics) gives for each of this thread's channels. A block's threads share the
// work, and all of them call it.
template <typename Result, int kLanes, typename I, typename Compute>
__device__ __forceinline__ Pack<Result, kLanes> ForOwnChannels(const Tiling& tiling,
                                                               const TilePlace<I>& place,
                                                               const GroupStatistics& group,
                                                               Compute compute) {
  // Plain floats, since shared memory cannot have a type with initial values.
  __shared__ Pack<float, sizeof(Result) / sizeof(float) * kLanes> results[LineColumns(kLanes)];
  const int width = tiling.across * kLanes;
  if (const auto thread = static_cast<int>(threadIdx.x); thread < width) {
    const int64_t channel = static_cast<int64_t>(place.tile) * width + thread;
    Result result;
    if (channel < group.channels) {
      result =
          compute(channel, StatsFromMoments(group.moments[channel], group.moments[group.channels + channel],
                                            group.values, group.eps));
    }
    reinterpret_cast<Result*>(results)[thread] = result;
  }
  __syncthreads();
  return reinterpret_cast<const Pack<Result, kLanes>*>(results)[place.across];
}

__device__ __forceinline__ void Accumulate(bool first, float& total, double term) {
  total = static_cast<float>(first ? term : total + term);
}

// A thread sums its values' distances from its first, which lose no digits to a mean that is far from 0.
// Returns its channels' sums, and then their sums of squares.
template <typename T, int kLanes>
__device__ __forceinline__ Pack<double, 2 * kLanes> OwnMoments(const SumMoments& args,
                                                               const TilePlace<Index<kLanes>>& place) {
  using I = Index<kLanes>;
  const auto load = [&](I pack) { return Load<T, kLanes>(args.x, pack); };
  Pack<float, kLanes> center{};
  if (place.first_row < place.end_row)
    center = WidenPack<T, kLanes>(load(place.first_row * static_cast<I>(args.tiling.columns) + place.column));
  Pack<float, kLanes> sum{};
  Pack<float, kLanes> squares{};
  I rows = 0;
  ForEachPack(args.tiling, place, load, [&](I /*pack*/, const auto& stored) {
    const auto x = WidenPack<T, kLanes>(stored);
    for (int i = 0; i < kLanes; ++i) {
      const float distance = x.lane[i] - center.lane[i];
      sum.lane[i] += distance;
      squares.lane[i] += distance * distance;
    }
    ++rows;
  });
  Pack<double, 2 * kLanes> moments;
  for (int i = 0; i < kLanes; ++i) {
    moments.lane[i] = static_cast<double>(rows) * center.lane[i] + sum.lane[i];
    moments.lane[kLanes + i] = (moments.lane[i] + sum.lane[i]) * center.lane[i] + squares.lane[i];
  }
  return moments;
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumMoments& args) {
  const auto place = PlaceIn<kLanes>(args.tiling);
  Pack<double, 2 * kLanes> own;
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) { own = OwnMoments<T, kLanes>(args, place); });
  CombineColumns<Sum<double>>(
      args.tiling, place, args.meeting, own, [&](uint64_t column, int i, double total) {
        args.moments[i / kLanes * args.channels + column * kLanes + i % kLanes] = total;
      });
}

template <int kLanes>
__device__ __forceinline__ void Run(const Normalize& args) {
  using I = Index<kLanes>;
  const auto place = PlaceIn<kLanes>(args.tiling);
  const auto normalize = ForOwnChannels<CenteredAffine, kLanes>(
      args.tiling, place, args.statistics, [&](int64_t channel, const ChannelStats& stats) {
        if (place.chunk == 0) {
          Accumulate(args.first_group, args.mean_share[channel], MeanShare(stats, args.samples, args.total));
          Accumulate(args.first_group, args.variance_share[channel],
                     VarianceShare(stats, args.samples, args.variance_total));
        }
        return Normalizer(stats, args.gamma[channel], args.beta[channel]);
      });
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) {
    const auto load = [&](I pack) {
      Pack<Packed<T, kLanes>, 2> loaded{{Load<T, kLanes>(args.x, pack)}};
      if (args.residual != nullptr) loaded.lane[1] = Load<T, kLanes>(args.residual, pack);
      return loaded;
    };
    ForEachPack(args.tiling, place, load, [&](I pack, const auto& loaded) {
      auto y = WidenPack<T, kLanes>(loaded.lane[0]);
      const auto residual = WidenPack<T, kLanes>(loaded.lane[1]);
      for (int i = 0; i < kLanes; ++i) {
        const float sum = normalize.lane[i](y.lane[i]) + residual.lane[i];
        y.lane[i] = args.relu && sum < 0 ? 0.0F : sum;
      }
      PacksOf<T, kLanes>(args.y)[pack] = NarrowPack<T>(y);
    });
  });
}

// Its channels' sums of dz, and then of dz * xhat.
template <typename T, int kLanes>
__device__ __forceinline__ Pack<float, 2 * kLanes> OwnGradientSums(const SumGradients& args,
                                                                   const TilePlace<Index<kLanes>>& place,
                                                                   const Pack<CenteredAffine, kLanes>& xhat) {
  using I = Index<kLanes>;
  struct Loaded {
    Packed<T, kLanes> dy, x, y, dy2;
  };
  const auto load = [&](I pack) {
    Loaded loaded{Load<T, kLanes>(args.dy, pack), Load<T, kLanes>(args.x, pack), {}, {}};
    if (args.y != nullptr) loaded.y = Load<T, kLanes>(args.y, pack);
    if (args.dy2 != nullptr) loaded.dy2 = Load<T, kLanes>(args.dy2, pack);
    return loaded;
  };
  Pack<float, 2 * kLanes> sums{};
  ForEachPack(args.tiling, place, load, [&](I pack, const Loaded& loaded) {
    auto dz = WidenPack<T, kLanes>(loaded.dy);
    if (args.y != nullptr) {
      const auto y = WidenPack<T, kLanes>(loaded.y);
      const auto dy2 = WidenPack<T, kLanes>(loaded.dy2);
      for (int i = 0; i < kLanes; ++i) dz.lane[i] = y.lane[i] <= 0 ? 0.0F : dz.lane[i] + dy2.lane[i];
      PacksOf<T, kLanes>(args.dz)[pack] = NarrowPack<T>(dz);
    }
    const auto x = WidenPack<T, kLanes>(loaded.x);
    for (int i = 0; i < kLanes; ++i) {
      sums.lane[i] += dz.lane[i];
      sums.lane[kLanes + i] += dz.lane[i] * xhat.lane[i](x.lane[i]);
    }
  });
  return sums;
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumGradients& args) {
  const auto place = PlaceIn<kLanes>(args.tiling);
  const auto xhat = ForOwnChannels<CenteredAffine, kLanes>(
      args.tiling, place, args.statistics,
      [](int64_t /*channel*/, const ChannelStats& stats) { return Normalizer(stats, 1, 0); });
  Pack<float, 2 * kLanes> own;
  WithPackedElement<kLanes>(args.format,
                            [&]<typename T>(T) { own = OwnGradientSums<T, kLanes>(args, place, xhat); });
  CombineColumns<Sum<float>>(args.tiling, place, args.meeting, own, [&](uint64_t column, int i, float total) {
    const uint64_t channel = column * kLanes + i % kLanes;
    args.sums[i / kLanes * args.statistics.channels + channel] = total;
    Accumulate(args.first_group, (i < kLanes ? args.dbeta : args.dgamma)[channel], total);
  });
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeGradient& args) {
  using I = Index<kLanes>;
  const auto place = PlaceIn<kLanes>(args.tiling);
  const auto gradient = ForOwnChannels<InputGradient, kLanes>(
      args.tiling, place, args.statistics, [&](int64_t channel, const ChannelStats& stats) {
        return InputGradientOf(stats, args.gamma[channel], args.sums[channel],
                               args.sums[args.statistics.channels + channel]);
      });
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) {
    const auto load = [&](I pack) {
      return Pack<Packed<T, kLanes>, 2>{{Load<T, kLanes>(args.dz, pack), Load<T, kLanes>(args.x, pack)}};
    };
    ForEachPack(args.tiling, place, load, [&](I pack, const auto& loaded) {
      auto dx = WidenPack<T, kLanes>(loaded.lane[0]);
      const auto x = WidenPack<T, kLanes>(loaded.lane[1]);
      for (int i = 0; i < kLanes; ++i)
        dx.lane[i] = dx.lane[i] * gradient.lane[i].dz_scale + gradient.lane[i].of_x(x.lane[i]);
      PacksOf<T, kLanes>(args.dx)[pack] = NarrowPack<T>(dx);
    });
  });
}

}  // namespace sluice::cuda
