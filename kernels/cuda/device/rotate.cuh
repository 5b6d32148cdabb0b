// The rotary embedding.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/kernels.h"

namespace sluice::cuda {

template <int kLanes>
__device__ __forceinline__ void Run(const Rotate& args) {
  using I = Index<kLanes>;
  const I pair = OwnPack<kLanes>();
  if (pair >= static_cast<I>(args.pairs)) return;
  const auto half = static_cast<I>(args.half.value);
  const I first = pair + Divide(pair, args.half).quotient * half;
  const I angle = OffsetOf(args.angles, pair);
  const auto cosines = Load<float, kLanes>(args.cosines, angle);
  const auto sines = Load<float, kLanes>(args.sines, angle);
  WithPackedElement<kLanes>(args.format, [&]<typename T>(T) {
    auto a = WidenPack<T, kLanes>(Load<T, kLanes>(args.x, first));
    auto b = WidenPack<T, kLanes>(Load<T, kLanes>(args.x, first + half));
    for (int i = 0; i < kLanes; ++i) {
      const float turned = a.lane[i] * cosines.lane[i] - b.lane[i] * sines.lane[i];
      b.lane[i] = b.lane[i] * cosines.lane[i] + a.lane[i] * sines.lane[i];
      a.lane[i] = turned;
    }
    PacksOf<T, kLanes>(args.y)[first] = NarrowPack<T>(a);
    PacksOf<T, kLanes>(args.y)[first + half] = NarrowPack<T>(b);
  });
}

}  // namespace sluice::cuda
