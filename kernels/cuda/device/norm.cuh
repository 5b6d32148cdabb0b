// Layer norm and RMS norm. A row stays in its team's registers, so it is read once. Of a row that is too long
// for that, the rest is read again from the cache.
#pragma once

#include "kernels/cuda/device/floats.cuh"
#include "kernels/cuda/device/norm.h"
#include "kernels/cuda/device/reduce.cuh"

namespace sluice::cuda {

// The packs of one row that a thread takes: the same in every pass, so that it may write over its inputs.
template <int kLanes>
struct RowPlace {
  using I = Index<kLanes>;

  __device__ __forceinline__ RowPlace(const NormRows& rows, int64_t row)
      : first(MemberOf(rows.teams)),
        step(rows.teams.threads),
        end(row < rows.teams.rows ? static_cast<I>(rows.norm.width / kLanes) : 0),
        offset(static_cast<I>(row) * end) {}

  // Calls visit(column, slot), where the slot is below Teams::kPacks for a pack that registers hold.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    SLUICE_UNROLL
    for (int slot = 0; slot < Teams::kPacks; ++slot) {
      if (first + slot * step < end) visit(first + slot * step, slot);
    }
#pragma unroll 1
    for (I column = first + Teams::kPacks * step; column < end; column += step) visit(column, Teams::kPacks);
  }

  I first;
  I step;
  I end;  // Teams past the last row have no columns, but must still reach every barrier.
  I offset;
};

// A thread's share of a row. That of a null tensor must not be asked for.
template <typename T, int kLanes>
class HeldRow {
 public:
  __device__ __forceinline__ HeldRow(const void* tensor, const RowPlace<kLanes>& place)
      : tensor_(tensor), offset_(place.offset) {
    place.ForEach([&](Index<kLanes> column, int slot) {
      if (slot < Teams::kPacks && tensor != nullptr) held_[slot] = (*this)(column);
    });
  }

  __device__ __forceinline__ Pack<float, kLanes> operator()(Index<kLanes> column, int slot) const {
    return WidenPack<T, kLanes>(slot < Teams::kPacks ? held_[slot] : (*this)(column));
  }

 private:
  __device__ __forceinline__ Packed<T, kLanes> operator()(Index<kLanes> column) const {
    return Load<T, kLanes>(tensor_, offset_ + column);
  }

  const void* tensor_;
  Index<kLanes> offset_;
  Packed<T, kLanes> held_[Teams::kPacks] = {};
};

template <typename T, int kLanes>
__device__ __forceinline__ float CenterOf(const NormRows& rows, const RowPlace<kLanes>& place,
                                          const HeldRow<T, kLanes>& x) {
  if (!rows.norm.centered) return 0;
  float sum = 0;
  place.ForEach([&](auto column, int slot) {
    const auto values = x(column, slot);
    for (int i = 0; i < kLanes; ++i) sum += values.lane[i];
  });
  return CombineTeam<Sum<float>>(rows.teams, sum) / static_cast<float>(rows.norm.width);
}

template <typename T, int kLanes>
__device__ __forceinline__ void NormalizeRow(const NormalizeRows& args) {
  const NormRows& rows = args.rows;
  const RowPlace<kLanes> place(rows, TeamOf(rows.teams));
  const HeldRow<T, kLanes> x(rows.x, place);
  const float center = CenterOf(rows, place, x);
  Pack<float, 2> sums{};
  place.ForEach([&](auto column, int slot) {
    const auto values = x(column, slot);
    for (int i = 0; i < kLanes; ++i) {
      const float d = values.lane[i] - center;
      sums.lane[0] += d;
      sums.lane[1] += d * d;
    }
  });
  sums = CombineThreads<Sum<float>>({1, rows.teams.threads}, sums);
  const CenteredAffine xhat = RowNormalizer(rows.norm, {center, sums.lane[0], sums.lane[1]});
  place.ForEach([&](auto column, int slot) {
    auto y = x(column, slot);
    const auto gamma = Load<float, kLanes>(rows.gamma, column);
    const auto beta = Load<float, kLanes>(args.beta, column);
    for (int i = 0; i < kLanes; ++i) y.lane[i] = xhat(y.lane[i]) * gamma.lane[i] + beta.lane[i];
    if constexpr (std::is_same_v<T, float>) {
      StoreAs(args.y_format, args.y, place.offset + column, y);
    } else {
      PacksOf<T, kLanes>(args.y)[place.offset + column] = NarrowPack<T>(y);
    }
  });
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeRows& args) {
  WithPackedElement<kLanes>(args.rows.format, [&]<typename T>(T) { NormalizeRow<T, kLanes>(args); });
}

// A thread's part of dgamma or of dbeta. What registers do not hold is summed in its block's row of the
// partials: rows that long have a whole block as their team.
template <int kLanes>
class ColumnSums {
 public:
  __device__ __forceinline__ ColumnSums(float* partials, const RowPlace<kLanes>& columns)
      : partials_(PacksOf<float, kLanes>(partials)) {
    columns.ForEach([&](auto column, int slot) {
      if (slot == Teams::kPacks) partials_[column] = {};
    });
  }

  __device__ __forceinline__ void Add(Index<kLanes> column, int slot, const Pack<float, kLanes>& terms) {
    const auto plus = [&](Pack<float, kLanes> sums) {
      for (int i = 0; i < kLanes; ++i) sums.lane[i] += terms.lane[i];
      return sums;
    };
    if (slot < Teams::kPacks) {
      held_[slot] = plus(held_[slot]);
    } else {
      partials_[column] = plus(Load<float, kLanes>(partials_, column));
    }
  }

  // Every thread of the block calls it.
  __device__ __forceinline__ void Publish(const RowPlace<kLanes>& columns) {
    const auto threads = static_cast<int>(columns.step);
    SLUICE_UNROLL
    for (auto& sums : held_) sums = CombineThreads<Sum<float>>({threads, kBlockThreads}, sums);
    if (static_cast<int>(threadIdx.x) >= threads) return;
    columns.ForEach([&](auto column, int slot) {
      if (slot < Teams::kPacks) partials_[column] = held_[slot];
    });
  }

 private:
  Pack<float, kLanes>* partials_;
  Pack<float, kLanes> held_[Teams::kPacks] = {};
};

template <typename T, typename Dy, int kLanes>
__device__ __forceinline__ void DifferentiateRow(const NormalizeRowsGradient& args, int64_t row,
                                                 ColumnSums<kLanes>& dgamma, ColumnSums<kLanes>& dbeta) {
  const NormRows& rows = args.rows;
  const RowPlace<kLanes> place(rows, row);
  const HeldRow<T, kLanes> x(rows.x, place);
  const HeldRow<Dy, kLanes> dy(args.dy, place);
  constexpr bool kWide = std::is_same_v<T, float>;
  const HeldRow<T, kLanes> term(kWide ? args.term : nullptr, place);
  const float center = CenterOf(rows, place, x);
  Pack<float, 4> sums{};
  place.ForEach([&](auto column, int slot) {
    const auto values = x(column, slot);
    const auto incoming = dy(column, slot);
    const auto gamma = Load<float, kLanes>(rows.gamma, column);
    for (int i = 0; i < kLanes; ++i) {
      const float d = values.lane[i] - center;
      const float dxhat = incoming.lane[i] * gamma.lane[i];
      sums.lane[0] += d;
      sums.lane[1] += d * d;
      sums.lane[2] += dxhat;
      sums.lane[3] += dxhat * d;
    }
  });
  sums = CombineThreads<Sum<float>>({1, rows.teams.threads}, sums);
  const RowGradient gradient =
      RowGradientOf(rows.norm, {center, sums.lane[0], sums.lane[1], sums.lane[2], sums.lane[3]});
  place.ForEach([&](auto column, int slot) {
    const auto values = x(column, slot);
    const auto incoming = dy(column, slot);
    const auto gamma = Load<float, kLanes>(rows.gamma, column);
    Pack<float, kLanes> dx;
    Pack<float, kLanes> scaled;
    for (int i = 0; i < kLanes; ++i) {
      scaled.lane[i] = incoming.lane[i] * gradient.xhat(values.lane[i]);
      dx.lane[i] = gradient.Dx(incoming.lane[i] * gamma.lane[i], values.lane[i]);
    }
    dgamma.Add(column, slot, scaled);
    dbeta.Add(column, slot, incoming);
    if (kWide && args.term != nullptr) {
      const auto terms = term(column, slot);
      for (int i = 0; i < kLanes; ++i) dx.lane[i] += terms.lane[i];
    }
    PacksOf<T, kLanes>(args.dx)[place.offset + column] = NarrowPack<T>(dx);
    if (kWide && args.copy != nullptr) StoreAs(args.copy_format, args.copy, place.offset + column, dx);
  });
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeRowsGradient& args) {
  const NormRows& rows = args.rows;
  const RowPlace<kLanes> columns(rows, /*row=*/-1);  // All of them, even if there are no rows.
  float* const partials = args.partials + int64_t{blockIdx.x} * 2 * rows.norm.width;
  ColumnSums<kLanes> dgamma(partials, columns);
  ColumnSums<kLanes> dbeta(partials + rows.norm.width, columns);
  WithPackedElement<kLanes>(rows.format, [&]<typename T>(T x) {
    const auto differentiate = [&]<typename Dy>(Dy) {
      for (int64_t done = 0; done < rows.teams.rows; done += rows.teams.count)
        DifferentiateRow<T, Dy, kLanes>(args, done + TeamOf(rows.teams), dgamma, dbeta);
    };
    if constexpr (std::is_same_v<T, float>) {
      WithElement(args.dy_format, differentiate);
    } else {
      differentiate(x);
    }
  });
  dgamma.Publish(columns);
  dbeta.Publish(columns);
}

template <int kLanes>
__device__ __forceinline__ void Run(const SumPartials& args) {
  const Tiling& tiling = args.tiling;
  const auto place = PlaceIn<kLanes>(tiling);
  Pack<float, 1> own{};
  Sweep<uint64_t>(
      place.first_row, place.end_row, tiling.down,
      [&](uint64_t row) { return args.partials[row * tiling.columns + place.column]; },
      [&](uint64_t /*row*/, float term) { own.lane[0] += term; });
  CombineColumns<Sum<float>>(tiling, place, {}, own, [&](uint64_t column, int /*lane*/, float total) {
    const auto width = static_cast<uint32_t>(args.width);
    const SumPartials::Total& to = args.totals[static_cast<uint32_t>(column) / width];
    const uint32_t at = static_cast<uint32_t>(column) % width;
    if (to.values != nullptr) to.values[at] = total;
    if (to.copy != nullptr) to.copy[at] = total;
    if (to.as_f64 != nullptr) to.as_f64[at] = total;
  });
}

// ---- Group norm. Passes after the first find a group in the cache.

// A thread's packs of its block's group: the same in every pass, so that it may write over its inputs.
template <typename T, int kLanes>
class GroupPlace {
 public:
  using I = Index<kLanes>;

  __device__ __forceinline__ explicit GroupPlace(const NormGroups& groups)
      : groups_(groups),
        row_packs_(static_cast<I>(groups.groups * groups.packs)),
        sample_(blockIdx.x / static_cast<unsigned>(groups.groups)),
        first_(static_cast<I>(blockIdx.x % static_cast<unsigned>(groups.groups) * groups.packs)) {}

  // Calls visit(column, whether it is the group's) as often in all threads, so that it may have barriers.
  template <typename Visit>
  __device__ __forceinline__ void ForEachColumn(Visit visit) const {
#pragma unroll 1
    for (I tile = 0; tile < static_cast<I>(groups_.packs); tile += groups_.across) {
      const I own = tile + (threadIdx.x & (groups_.across - 1));
      visit(first_ + own, own < static_cast<I>(groups_.packs));
    }
  }

  // Calls visit(pack, x there) for this thread's pixels.
  template <typename Visit>
  __device__ __forceinline__ void ForEachPixel(I column, Visit visit) const {
    const I pixels = static_cast<I>(groups_.pixels);
    const auto at = [&](I pixel) { return (sample_ * pixels + pixel) * row_packs_ + column; };
    Sweep<I>(
        threadIdx.x >> Log2(groups_.across), pixels, kBlockThreads >> Log2(groups_.across),
        [&](I pixel) { return Load<T, kLanes>(groups_.x, at(pixel)); },
        [&](I pixel, const auto& x) { visit(at(pixel), WidenPack<T, kLanes>(x)); });
  }

  // The group's sums of x - center and of its square.
  __device__ __forceinline__ Pack<float, 2> SumsAbout(float center) const {
    Pack<float, 2> sums{};
    ForEachColumn([&](I column, bool own) {
      if (!own) return;
      ForEachPixel(column, [&](I /*pack*/, const auto& x) {
        for (const float value : x.lane) {
          sums.lane[0] += value - center;
          sums.lane[1] += (value - center) * (value - center);
        }
      });
    });
    return CombineThreads<Sum<float>>({1, kBlockThreads}, sums);
  }

  __device__ __forceinline__ CenteredAffine Normalizer() const {
    const float center = SumsAbout(0).lane[0] / static_cast<float>(groups_.norm.width);
    const Pack<float, 2> sums = SumsAbout(center);
    return RowNormalizer(groups_.norm, {center, sums.lane[0], sums.lane[1]});
  }

  // In a tensor of [N,C].
  __device__ __forceinline__ I OfSample(I column) const { return sample_ * row_packs_ + column; }

 private:
  const NormGroups& groups_;
  I row_packs_;
  I sample_;
  I first_;
};

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeGroups& args) {
  WithPackedElement<kLanes>(args.groups.format, [&]<typename T>(T) {
    const GroupPlace<T, kLanes> place(args.groups);
    const CenteredAffine xhat = place.Normalizer();
    place.ForEachColumn([&](auto column, bool own) {
      if (!own) return;
      const auto gamma = Load<float, kLanes>(args.groups.gamma, column);
      const auto beta = Load<float, kLanes>(args.beta, column);
      place.ForEachPixel(column, [&](auto pack, Pack<float, kLanes> y) {
        for (int i = 0; i < kLanes; ++i) y.lane[i] = xhat(y.lane[i]) * gamma.lane[i] + beta.lane[i];
        PacksOf<T, kLanes>(args.y)[pack] = NarrowPack<T>(y);
      });
    });
  });
}

// Stores the sample's dgamma and dbeta, and returns what dx needs of them.
template <typename T, int kLanes>
__device__ __forceinline__ RowGradient SumGroupGradient(const NormalizeGroupsGradient& args,
                                                        const GroupPlace<T, kLanes>& place) {
  const NormGroups& groups = args.groups;
  const CenteredAffine xhat = place.Normalizer();
  Pack<float, 2> totals{};
  place.ForEachColumn([&](auto column, bool own) {
    Pack<float, kLanes> dgamma{};
    Pack<float, kLanes> dbeta{};
    if (own) {
      place.ForEachPixel(column, [&](auto pack, const auto& x) {
        const auto dy = WidenPack<T, kLanes>(Load<T, kLanes>(args.dy, pack));
        for (int i = 0; i < kLanes; ++i) {
          dgamma.lane[i] += dy.lane[i] * xhat(x.lane[i]);
          dbeta.lane[i] += dy.lane[i];
        }
      });
    }
    dgamma = CombineThreads<Sum<float>>({groups.across, kBlockThreads}, dgamma);
    dbeta = CombineThreads<Sum<float>>({groups.across, kBlockThreads}, dbeta);
    if (!own || static_cast<int>(threadIdx.x) >= groups.across) return;
    PacksOf<float, kLanes>(args.dgamma)[place.OfSample(column)] = dgamma;
    PacksOf<float, kLanes>(args.dbeta)[place.OfSample(column)] = dbeta;
    const auto gamma = Load<float, kLanes>(groups.gamma, column);
    for (int i = 0; i < kLanes; ++i) {
      totals.lane[0] += gamma.lane[i] * dbeta.lane[i];
      totals.lane[1] += gamma.lane[i] * dgamma.lane[i];
    }
  });
  totals = CombineThreads<Sum<float>>({1, kBlockThreads}, totals);
  const auto values = static_cast<float>(groups.norm.width);
  return {xhat, totals.lane[0] / values, totals.lane[1] / values};
}

template <int kLanes>
__device__ __forceinline__ void Run(const NormalizeGroupsGradient& args) {
  WithPackedElement<kLanes>(args.groups.format, [&]<typename T>(T) {
    const GroupPlace<T, kLanes> place(args.groups);
    const RowGradient gradient = SumGroupGradient(args, place);
    place.ForEachColumn([&](auto column, bool own) {
      if (!own) return;
      const auto gamma = Load<float, kLanes>(args.groups.gamma, column);
      place.ForEachPixel(column, [&](auto pack, const auto& x) {
        auto dx = WidenPack<T, kLanes>(Load<T, kLanes>(args.dy, pack));
        for (int i = 0; i < kLanes; ++i) dx.lane[i] = gradient.Dx(dx.lane[i] * gamma.lane[i], x.lane[i]);
        PacksOf<T, kLanes>(args.dx)[pack] = NarrowPack<T>(dx);
      });
    });
  });
}

}  // namespace sluice::cuda
