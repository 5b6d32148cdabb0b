#include <cmath>

#include "kernels/cpu/vector/stored.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using HalfVector = float __attribute__((vector_size(sizeof(Vector) / 2)));
using Doubles = double __attribute__((vector_size(sizeof(Vector))));

// These loops wait for memory, and the hardware does not look far enough ahead by itself.
constexpr int64_t kAhead = 1024;

// The loops' bodies are written once, for a vector of columns and for a single one.
template <typename T, typename Element>
SLUICE_PORTABLE T Stream(const void* tensor, int64_t at, int64_t ahead = kAhead) {
  const Element* from = static_cast<const Element*>(tensor) + at;
  __builtin_prefetch(reinterpret_cast<const float*>(from) + ahead);
  return Read<T>(from);
}
template <typename Element, typename T>
SLUICE_PORTABLE void StreamOut(const T& value, void* tensor, int64_t at) {
  Element* to = static_cast<Element*>(tensor) + at;
  __builtin_prefetch(reinterpret_cast<const float*>(to) + kAhead);
  Write(value, to);
}

SLUICE_PORTABLE double Widen(float value) { return value; }
SLUICE_PORTABLE Doubles Widen(const HalfVector& value) { return __builtin_convertvector(value, Doubles); }

SLUICE_PORTABLE void AddTo(double* total, float value) { *total += value; }
SLUICE_PORTABLE void AddTo(double* totals, const Vector& values) {
  float lanes[kLanes];
  Store(values, lanes);
  for (int i = 0; i < kLanes; i += kLanes / 2)
    Write(Read<Doubles>(totals + i) + Widen(Read<HalfVector>(lanes + i)), totals + i);
}

template <typename Columns, int kLineCount>
struct Band {
  using T = Columns;
  static constexpr int kLines = kLineCount;
};

// Calls visit(Band, element, column) for the first line of each band. Taking several lines at once lets
// sums stay in registers between them.
template <int kLines, typename Wide, typename Visit>
SLUICE_PORTABLE void ForEachBand(Lines lines, Visit visit) {
  constexpr int64_t kStep = sizeof(Wide) / sizeof(float);
  const int64_t least = kLines > 1 ? kLines * lines.width : 1;
  for (; lines.end - lines.begin >= least; lines.begin += kLines * lines.width) {
    const int64_t columns = Min(lines.width, lines.end - lines.begin);
    int64_t column = 0;
    for (; column + kStep <= columns; column += kStep)
      visit(Band<Wide, kLines>{}, lines.begin + column, column);
    for (; column < columns; ++column) visit(Band<float, kLines>{}, lines.begin + column, column);
  }
  if constexpr (kLines > 1) ForEachBand<1, Wide>(lines, visit);
}

// A CenteredAffine for each column.
template <typename T>
SLUICE_PORTABLE T Affine(const float* affine, int64_t width, const T& x) {
  return (x - Read<T>(affine)) * Read<T>(affine + width) + Read<T>(affine + 2 * width);
}

template <typename E>
__attribute__((flatten)) void Moments(const Lines& lines, const void* x, double* totals) {
  const int64_t width = lines.width;
  const int64_t ahead = Max(2 * kAhead, 4 * width);
  ForEachBand<4, HalfVector>(lines, [=]<typename B>(B, int64_t at, int64_t column) {
    using Wide = decltype(Widen(typename B::T{}));
    auto sum = Read<Wide>(totals + column);
    auto squares = Read<Wide>(totals + width + column);
#pragma GCC unroll 4
    for (int line = 0; line < B::kLines; ++line) {
      const Wide value = Widen(Stream<typename B::T, E>(x, at + line * width, ahead));
      sum += value;
      squares += value * value;
    }
    Write(sum, totals + column);
    Write(squares, totals + width + column);
  });
}

template <typename E>
__attribute__((flatten)) void Normalize(const Lines& lines, const void* x, const float* affine,
                                        const void* residual, bool relu, void* y) {
  const float floor = relu ? 0 : -INFINITY;
  ForEachBand<1, Vector>(lines, [=, width = lines.width]<typename B>(B, int64_t at, int64_t column) {
    using T = B::T;
    T value = Affine(affine + column, width, Stream<T, E>(x, at));
    if (residual != nullptr) value += Stream<T, E>(residual, at);
    StreamOut<E>(value < floor ? T{} + floor : value, y, at);
  });
}

template <typename E>
__attribute__((flatten)) void GradSums(const Lines& lines, const MaskedGradient& gradient, const void* x,
                                       const float* center, double* totals) {
  const int64_t width = lines.width;
  const int64_t ahead = Max(kAhead, 4 * width);
  ForEachBand<4, Vector>(lines, [=]<typename B>(B, int64_t at, int64_t column) {
    using T = B::T;
    const T mean = Read<T>(center + column);
    T sum{};
    T product{};
#pragma GCC unroll 4
    for (int line = 0; line < B::kLines; ++line) {
      const int64_t i = at + line * width;
      T dz = Stream<T, E>(gradient.dy, i, ahead);
      if (gradient.dy2 != nullptr) dz += Stream<T, E>(gradient.dy2, i, ahead);
      if (gradient.y != nullptr) {
        dz = Stream<T, E>(gradient.y, i, ahead) <= 0 ? T{} : dz;
        Write(dz, static_cast<E*>(gradient.dz) + i);
      }
      sum += dz;
      product += dz * (Stream<T, E>(x, i, ahead) - mean);
    }
    AddTo(totals + column, sum);
    AddTo(totals + width + column, product);
  });
}

template <typename E>
__attribute__((flatten)) void GradInput(const Lines& lines, const void* dz, const void* x,
                                        const float* affine, void* dx) {
  ForEachBand<1, Vector>(lines, [=, width = lines.width]<typename B>(B, int64_t at, int64_t column) {
    using T = B::T;
    StreamOut<E>(Affine(affine + column, width, Stream<T, E>(x, at)) +
                     Stream<T, E>(dz, at) * Read<T>(affine + 3 * width + column),
                 dx, at);
  });
}

template <typename E>
constexpr BatchNormLoops kLoops{Moments<E>, Normalize<E>, GradSums<E>, GradInput<E>};

}  // namespace

constinit const ByElement<BatchNormLoops> kBatchNormLoops{kLoops<float>, kLoops<BFloat>};

}  // namespace sluice::cpu::SLUICE_ISA
