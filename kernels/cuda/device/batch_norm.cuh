// Batch norm over a matrix of rows by channels. A thread keeps to one pack of channels, and its loop is all
// in f32. What needs f64 is worked out once for each of a block's channels.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/shared/norm_math.h"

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
__device__ __forceinline__ const Pack<Result, kLanes>& ForOwnChannels(const Tiling& tiling,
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

// What a ReLU after the norm was given, or without one something positive. The center is that of xhat.
struct ReluInput {
  float scale = 0;
  float shift = 1;

  static __device__ __forceinline__ ReluInput Of(const ChannelStats& stats, const float* gamma,
                                                 const float* beta, int64_t channel) {
    if (beta == nullptr) return {};
    const CenteredAffine y = Normalizer(stats, gamma[channel], beta[channel]);
    return {y.scale, y.shift};
  }
  __device__ __forceinline__ float Mask(float dy, float centered) const {
    return centered * scale + shift <= 0 ? 0.0F : dy;
  }
};

template <typename Function>
struct Masked {
  Function of_x;
  ReluInput relu;
};

// Its channels' sums of dz, and then of dz * xhat.
template <typename T, int kLanes>
__device__ __forceinline__ Pack<float, 2 * kLanes> OwnGradientSums(
    const SumGradients& args, const TilePlace<Index<kLanes>>& place,
    const Pack<Masked<CenteredAffine>, kLanes>& channels) {
  using I = Index<kLanes>;
  Pack<float, kLanes> center;
  for (int i = 0; i < kLanes; ++i) center.lane[i] = channels.lane[i].of_x.center;
  Pack<float, 2 * kLanes> sums{};
  const auto add = [&](int i, float dz, float centered) {
    sums.lane[i] += dz;
    sums.lane[kLanes + i] += dz * centered;
  };
  const auto load = [&](I pack) {
    return Pack<Packed<T, kLanes>, 2>{{Load<T, kLanes>(args.dy, pack), Load<T, kLanes>(args.x, pack)}};
  };
  if (args.y == nullptr) {
    Pack<ReluInput, kLanes> relu;
    for (int i = 0; i < kLanes; ++i) relu.lane[i] = channels.lane[i].relu;
    ForEachPack(args.tiling, place, load, [&](I /*pack*/, const auto& loaded) {
      const auto dy = WidenPack<T, kLanes>(loaded.lane[0]);
      const auto x = WidenPack<T, kLanes>(loaded.lane[1]);
      for (int i = 0; i < kLanes; ++i) {
        const float centered = x.lane[i] - center.lane[i];
        add(i, relu.lane[i].Mask(dy.lane[i], centered), centered);
      }
    });
  } else {
    const auto load_all = [&](I pack) {
      const auto both = load(pack);
      Pack<Packed<T, kLanes>, 4> loaded{{both.lane[0], both.lane[1], Load<T, kLanes>(args.y, pack)}};
      if (args.dy2 != nullptr) loaded.lane[3] = Load<T, kLanes>(args.dy2, pack);
      return loaded;
    };
    ForEachPack(args.tiling, place, load_all, [&](I pack, const auto& loaded) {
      auto dz = WidenPack<T, kLanes>(loaded.lane[0]);
      const auto x = WidenPack<T, kLanes>(loaded.lane[1]);
      const auto y = WidenPack<T, kLanes>(loaded.lane[2]);
      const auto dy2 = WidenPack<T, kLanes>(loaded.lane[3]);
      for (int i = 0; i < kLanes; ++i) {
        dz.lane[i] = y.lane[i] <= 0 ? 0.0F : dz.lane[i] + dy2.lane[i];
        add(i, dz.lane[i], x.lane[i] - center.lane[i]);
      }
      PacksOf<T, kLanes>(args.dz)[pack] = NarrowPack<T>(dz);
    });
  }
  for (int i = 0; i < kLanes; ++i) {
    const CenteredAffine& xhat = channels.lane[i].of_x;
    sums.lane[kLanes + i] = sums.lane[kLanes + i] * xhat.scale + sums.lane[i] * xhat.shift;
  }
  return sums;
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumGradients& args) {
  const auto place = PlaceIn<kLanes>(args.tiling);
  const auto& channels = ForOwnChannels<Masked<CenteredAffine>, kLanes>(
      args.tiling, place, args.statistics, [&](int64_t channel, const ChannelStats& stats) {
        return Masked<CenteredAffine>{Normalizer(stats, 1, 0),
                                      ReluInput::Of(stats, args.gamma, args.beta, channel)};
      });
  Pack<float, 2 * kLanes> own;
  WithPackedElement<kLanes>(args.format,
                            [&]<typename T>(T) { own = OwnGradientSums<T, kLanes>(args, place, channels); });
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
  const auto channels = ForOwnChannels<Masked<InputGradient>, kLanes>(
      args.tiling, place, args.statistics, [&](int64_t channel, const ChannelStats& stats) {
        return Masked<InputGradient>{InputGradientOf(stats, args.gamma[channel], args.sums[channel],
                                                     args.sums[args.statistics.channels + channel]),
                                     ReluInput::Of(stats, args.gamma, args.beta, channel)};
      });
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) {
    const auto load = [&](I pack) {
      return Pack<Packed<T, kLanes>, 2>{{Load<T, kLanes>(args.dz, pack), Load<T, kLanes>(args.x, pack)}};
    };
    ForEachPack(args.tiling, place, load, [&](I pack, const auto& loaded) {
      auto dx = WidenPack<T, kLanes>(loaded.lane[0]);
      const auto x = WidenPack<T, kLanes>(loaded.lane[1]);
      for (int i = 0; i < kLanes; ++i) {
        const auto& [gradient, relu] = channels.lane[i];
        const float dz = relu.Mask(dx.lane[i], x.lane[i] - gradient.of_x.center);
        dx.lane[i] = dz * gradient.dz_scale + gradient.of_x(x.lane[i]);
      }
      PacksOf<T, kLanes>(args.dx)[pack] = NarrowPack<T>(dx);
    });
  });
}

template <int kLanes>
__device__ __forceinline__ void Run(const DescribeChannels& args) {
  const GroupStatistics& group = args.statistics;
  const int64_t channel = FirstElement<1>();
  if (channel >= group.channels) return;
  const auto given = [&](const float* vector, int64_t row = 0) {
    return vector == nullptr ? 0 : vector[row * group.channels + channel];
  };
  const auto put = [&](int which, float value) { args.vectors[which * args.pitch + channel] = value; };
  const auto put_affine = [&](int scale, const CenteredAffine& affine) {
    put(scale, affine.scale);
    put(scale + 1, affine.shift);
  };
  const ChannelStats stats = StatsFromMoments(group.moments[channel], group.moments[group.channels + channel],
                                              group.values, group.eps);
  const InputGradient gradient =
      InputGradientOf(stats, given(args.gamma), given(args.sums), given(args.sums, 1));
  put(kCenter, gradient.of_x.center);
  put_affine(kResultScale, Normalizer(stats, given(args.gamma), given(args.beta)));
  put_affine(kNormalScale, Normalizer(stats, 1, 0));
  put_affine(kGradientScale, gradient.of_x);
  put(kIncomingScale, gradient.dz_scale);
  if (args.mean_share != nullptr)
    args.mean_share[channel] = static_cast<float>(MeanShare(stats, args.samples, args.total));
  if (args.variance_share != nullptr)
    args.variance_share[channel] =
        static_cast<float>(VarianceShare(stats, args.samples, args.variance_total));
}

template <int kLanes>
__device__ __forceinline__ void Run(const MendMoments& args) {
  constexpr double kLeastShare = 1.0 / 256;  // Of the variance in the mean square.
  double* const sum = args.moments + blockIdx.x;
  double* const squares = sum + args.channels;
  if (!(*sum * *sum > (1 - kLeastShare) * *squares * static_cast<double>(args.rows))) return;
  Pack<double, 2> own = {};
#pragma unroll 1
  for (int64_t row = threadIdx.x; row < args.rows; row += kBlockThreads) {
    const double value = Widen(args.x[row * args.channels + blockIdx.x]);
    own.lane[0] += value;
    own.lane[1] += value * value;
  }
  own = CombineThreads<Sum<double>>({1, kBlockThreads}, own);
  if (threadIdx.x != 0) return;
  *sum = own.lane[0];
  *squares = own.lane[1];
}

}  // namespace sluice::cuda
