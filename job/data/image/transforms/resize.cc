#include "job/data/image/transforms/resize.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sluice::image {
namespace {

double Triangle(double distance) { return std::max(1 - distance, 0.0); }

// Keys's cubic, with a = -1/2.
double Cubic(double distance) {
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 : 0;
}

}  // namespace

void Resizer::PlanAxis(const Sampling& sampling, Taps& axis) {
  const bool cubic = filter_ == Filter::kBicubic;
  const double stretch = std::max(sampling.scale, 1.0);
  const double reach = cubic ? 2 * stretch : stretch;
  const auto centre_of = [&](int i) {
    return sampling.origin + (static_cast<double>(sampling.first + i) + 0.5) * sampling.scale;
  };
  const auto window_at = [&](double centre) {
    const auto nearest = [&](double at) {
      return static_cast<int>(std::clamp<double>(at + 0.5, sampling.begin, sampling.end));
    };
    return std::pair(nearest(centre - reach), nearest(centre + reach));
  };

  axis.begin = window_at(centre_of(0)).first;
  axis.end = window_at(centre_of(sampling.count - 1)).second;
  axis.taps = 0;
  for (int i = 0; i < sampling.count; ++i) {
    const auto [begin, end] = window_at(centre_of(i));
    axis.taps = std::max(axis.taps, end - begin);
  }
  // No weight reaches 2 / stretch, so each fits 16 bits, and a sum of bytes fits 32.
  axis.shift = std::min(14 + std::ilogb(stretch), 22);
  axis.first.resize(sampling.count);
  axis.values.assign(int64_t{sampling.count} * axis.padded(), 0);

  double* exact = exact_.Get(axis.taps);
  const double squeeze = 1 / stretch;
  const int one = 1 << axis.shift;
  for (int i = 0; i < sampling.count; ++i) {
    const double centre = centre_of(i);
    const auto [begin, end] = window_at(centre);
    double total = 0;
    for (int at = begin; at < end; ++at) {
      const double distance = std::abs(at + 0.5 - centre) * squeeze;
      total += exact[at - begin] = cubic ? Cubic(distance) : Triangle(distance);
    }
    // Every result has as many taps, so those near the end start early, with zeros.
    const int first = std::min(begin, axis.end - axis.taps);
    const int64_t result = sampling.reversed ? sampling.count - 1 - i : i;
    axis.first[result] = first - axis.begin;
    int16_t* values = &axis.values[result * axis.padded() + begin - first];
    // Rounding the running sum makes the weights add up to exactly one. It starts high enough to stay
    // positive, where a cast rounds down.
    const double unit = one / total;
    double sum = one + 0.5;
    for (int tap = 0, given = one; tap < end - begin; ++tap) {
      sum += exact[tap] * unit;
      values[tap] = static_cast<int16_t>(static_cast<int>(sum) - given);
      given = static_cast<int>(sum);
    }
  }
}

Box Resizer::Plan(const Sampling& across, const Sampling& down) {
  PlanAxis(across, across_);
  PlanAxis(down, down_);
  return {across_.begin, down_.begin, across_.end - across_.begin, down_.end - down_.begin};
}

void Resizer::Run(uint8_t* part, int64_t stride, const View& to) {
  const int rows = down_.end - down_.begin;
  const int bytes = to.size.width * kChannels;
  const int64_t spaced = (bytes / 32 + 1) * 32;  // With room for the extra byte that mix_columns writes.
  const View between{between_.Get(rows * spaced), {to.size.width, rows}, spaced};
  loops_.mix_columns({part, {across_.end - across_.begin, rows}, stride}, across_.first.data(),
                     across_.From(0), between);
  for (int y = 0; y < to.size.height; ++y) {
    loops_.mix_rows(between.row(down_.first[y]), spaced, down_.From(y), bytes, to.row(y));
  }
}

}  // namespace sluice::image
