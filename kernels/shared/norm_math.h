// The norms' arithmetic: for one channel of one of batch norm's groups, and for one row of a layer norm.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/base/portable.h"

namespace sluice {

struct ChannelStats {
  double n = 0;  // The values behind these statistics, on all ranks.
  double mean = 0;
  double variance = 0;  // Biased.
  double rstd = 0;
};

// A group with no values has mean and variance 0.
SLUICE_PORTABLE ChannelStats StatsFromMoments(double sum, double squares, double n, double eps) {
  const double inverse = n > 0 ? 1 / n : 0;
  const double mean = sum * inverse;
  const double spread = squares * inverse - mean * mean;
  const double variance = spread < 0 ? 0 : spread;  // In this form a NaN stays one.
  return {n, mean, variance, 1 / sqrt(variance + eps)};
}

// A group's terms in mean_share and var_share. `count` is its samples on all ranks.
SLUICE_PORTABLE double MeanShare(const ChannelStats& stats, double count, double total) {
  return count > 0 ? stats.mean * count / total : 0;
}
SLUICE_PORTABLE double VarianceShare(const ChannelStats& stats, double count, double variance_total) {
  return stats.n > 1 ? stats.variance * stats.n / (stats.n - 1) * count / variance_total : 0;
}

// The function (x - center) * scale + shift. Subtracting first avoids cancellation when the mean is far
// from 0, and `shift` makes up for what rounding the mean to `center` lost.
struct CenteredAffine {
  float center = 0;
  float scale = 0;
  float shift = 0;

  SLUICE_PORTABLE float operator()(float x) const { return (x - center) * scale + shift; }
};

// xhat * gamma + beta, as a function of x.
SLUICE_PORTABLE CenteredAffine Normalizer(const ChannelStats& stats, double gamma, double beta) {
  const auto center = static_cast<float>(stats.mean);
  const double scale = gamma * stats.rstd;
  return {center, static_cast<float>(scale), static_cast<float>(beta + (center - stats.mean) * scale)};
}

// dx = dz * dz_scale + of_x(x).
struct InputGradient {
  float dz_scale = 0;
  CenteredAffine of_x;
};

SLUICE_PORTABLE InputGradient InputGradientOf(const ChannelStats& stats, double gamma, double sum_dz,
                                              double sum_dz_xhat) {
  const double scale = gamma * stats.rstd;
  const double factor = stats.n > 0 ? -scale / stats.n : 0;
  return {static_cast<float>(scale), Normalizer(stats, factor * sum_dz_xhat, factor * sum_dz)};
}

// ---- Layer norm and RMS norm

struct RowNorm {
  int64_t width = 0;
  float eps = 0;
  bool centered = false;
};

// Sums along a row, with d = x - center and dxhat = dy * gamma. Any center near the mean keeps d^2 from
// cancelling; it is 0 unless the norm is centered.
struct RowSums {
  float center = 0;
  float d = 0;
  float d_squared = 0;
  float dxhat = 0;
  float dxhat_d = 0;
};

// xhat, as a function of x.
SLUICE_PORTABLE CenteredAffine RowNormalizer(const RowNorm& norm, const RowSums& sums) {
  const auto n = static_cast<float>(norm.width);
  const float offset = norm.centered ? sums.d / n : 0;
  const float spread = sums.d_squared / n - offset * offset;
  const float rstd = 1 / sqrtf((spread < 0 ? 0 : spread) + norm.eps);
  return {sums.center, rstd, -offset * rstd};
}

struct RowGradient {
  CenteredAffine xhat;
  float mean = 0;        // Of dxhat.
  float projection = 0;  // The mean of dxhat * xhat.

  SLUICE_PORTABLE float Dx(float dxhat, float x) const {
    return (dxhat - mean - xhat(x) * projection) * xhat.scale;
  }
};

SLUICE_PORTABLE RowGradient RowGradientOf(const RowNorm& norm, const RowSums& sums) {
  const auto n = static_cast<float>(norm.width);
  const CenteredAffine xhat = RowNormalizer(norm, sums);
  return {xhat, norm.centered ? sums.dxhat / n : 0,
          (sums.dxhat_d * xhat.scale + sums.dxhat * xhat.shift) / n};
}

}  // namespace sluice
