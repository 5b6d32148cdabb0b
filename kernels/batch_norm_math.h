// Batch norm's arithmetic for one channel of one group, as core/ops/ops.h defines it.
#pragma once

#include <cmath>

#include "kernels/portable.h"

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

}  // namespace sluice
