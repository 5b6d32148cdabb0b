#include "kernels/batch_norm_math.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

template <int kValue>
struct Constant {
  static constexpr int kCount = kValue;
};

// Calls visit(Constant<lines>, first element, columns). Taking several lines at once lets sums stay in
// registers between them.
template <int kLines, typename Visit>
void ForEachBand(const Lines& lines, Visit visit) {
  int64_t at = lines.begin;
  for (; at + kLines * lines.width <= lines.end; at += kLines * lines.width)
    visit(Constant<kLines>{}, at, lines.width);
  for (; at < lines.end; at += lines.width) visit(Constant<1>{}, at, Min(lines.width, lines.end - at));
}

SLUICE_PORTABLE CenteredAffine AffineAt(const float* affine, int64_t width, int64_t column) {
  return {affine[column], affine[width + column], affine[2 * width + column]};
}

void Moments(const Lines& lines, const float* x, double* totals) {
  ForEachBand<4>(lines, [=, width = lines.width](auto band, int64_t at, int64_t columns) {
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) {
      double sum = totals[column];
      double squares = totals[width + column];
#pragma GCC unroll 4
      for (int line = 0; line < band.kCount; ++line) {
        const double value = x[at + line * width + column];
        sum += value;
        squares += value * value;
      }
      totals[column] = sum;
      totals[width + column] = squares;
    }
  });
}

template <bool kResidual>
void NormalizeLines(const Lines& lines, const float* x, const float* affine, const float* residual,
                    float floor, float* y) {
  const int64_t width = lines.width;
  for (int64_t at = lines.begin; at < lines.end; at += width) {
    const int64_t columns = Min(width, lines.end - at);
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) {
      float value = AffineAt(affine, width, column)(x[at + column]);
      if constexpr (kResidual) value += residual[at + column];
      y[at + column] = value < floor ? floor : value;
    }
  }
}

void Normalize(const Lines& lines, const float* x, const float* affine, const float* residual, bool relu,
               float* y) {
  (residual ? NormalizeLines<true> : NormalizeLines<false>)(lines, x, affine, residual, relu ? 0 : -INFINITY,
                                                            y);
}

template <bool kMasked, bool kSecond>
void GradSumLines(const Lines& lines, const MaskedGradient& gradient, const float* x, const float* center,
                  double* totals) {
  ForEachBand<4>(lines, [=, width = lines.width](auto band, int64_t at, int64_t columns) {
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) {
      float sum = 0;
      float product = 0;
#pragma GCC unroll 4
      for (int line = 0; line < band.kCount; ++line) {
        const int64_t i = at + line * width + column;
        float dz = gradient.dy[i];
        if constexpr (kSecond) dz += gradient.dy2[i];
        if constexpr (kMasked) gradient.dz[i] = dz = gradient.y[i] <= 0 ? 0 : dz;
        sum += dz;
        product += dz * (x[i] - center[column]);
      }
      totals[column] += sum;
      totals[width + column] += product;
    }
  });
}

void GradSums(const Lines& lines, const MaskedGradient& gradient, const float* x, const float* center,
              double* totals) {
  if (gradient.dy2 != nullptr) return GradSumLines<true, true>(lines, gradient, x, center, totals);
  (gradient.y ? GradSumLines<true, false> : GradSumLines<false, false>)(lines, gradient, x, center, totals);
}

void GradInput(const Lines& lines, const float* dz, const float* x, const float* affine, float* dx) {
  const int64_t width = lines.width;
  for (int64_t at = lines.begin; at < lines.end; at += width) {
    const int64_t columns = Min(width, lines.end - at);
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) {
      dx[at + column] =
          AffineAt(affine, width, column)(x[at + column]) + dz[at + column] * affine[3 * width + column];
    }
  }
}

}  // namespace

constinit const BatchNormLoops kBatchNormLoops{Moments, Normalize, GradSums, GradInput};

}  // namespace sluice::cpu::SLUICE_ISA
