#include "kernels/cpu/vector/norm_loops.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

float CenterOf(const RowNorm& norm, const float* x) {
  if (!norm.centered) return 0;
  const int64_t width = norm.width;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < width; ++i) sum += x[i];
  return sum / static_cast<float>(width);
}

template <bool kWithGradient>
RowSums SumsOf(const RowNorm& norm, const float* x, const float* dy, const float* gamma) {
  const int64_t width = norm.width;
  const float center = CenterOf(norm, x);
  float d = 0;
  float d_squared = 0;
  float dxhat = 0;
  float dxhat_d = 0;
#pragma omp simd reduction(+ : d, d_squared, dxhat, dxhat_d)
  for (int64_t i = 0; i < width; ++i) {
    const float deviation = x[i] - center;
    d += deviation;
    d_squared += deviation * deviation;
    if constexpr (kWithGradient) {
      dxhat += dy[i] * gamma[i];
      dxhat_d += dy[i] * gamma[i] * deviation;
    }
  }
  return {center, d, d_squared, dxhat, dxhat_d};
}

void Normalize(const RowNorm& norm, const float* x, const float* gamma, const float* beta, float* y) {
  const int64_t width = norm.width;
  const CenteredAffine xhat = RowNormalizer(norm, SumsOf<false>(norm, x, nullptr, nullptr));
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = xhat(x[i]) * gamma[i] + beta[i];
}

void Gradient(const RowNorm& norm, const float* dy, const float* x, const float* gamma, float* dx,
              float* sums) {
  const int64_t width = norm.width;
  const RowGradient gradient = RowGradientOf(norm, SumsOf<true>(norm, x, dy, gamma));
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float incoming = dy[i];
    const float value = x[i];
    sums[i] += incoming * gradient.xhat(value);
    sums[width + i] += incoming;
    dx[i] = gradient.Dx(incoming * gamma[i], value);
  }
}

}  // namespace

constinit const NormLoops kNormLoops{Normalize, Gradient};

}  // namespace sluice::cpu::SLUICE_ISA
