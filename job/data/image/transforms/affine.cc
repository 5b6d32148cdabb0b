#include "job/data/image/transforms/affine.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

namespace sluice::image {
namespace {

constexpr int kBorder = 2;  // As far as four taps reach beyond the edge.
constexpr int kPhases = 1 << kPhaseBits;
constexpr int64_t kOnePixel = int64_t{1} << kPositionBits;

// Of four pixels in a line, for the point that is `d` past the second. Pillow's warps use the cubic with
// a = -1, unlike its resizing.
std::array<double, 4> WeightsAt(double d, Filter filter) {
  const double e = 1 - d;
  if (filter == Filter::kBilinear) return {0, e, d, 0};
  return {-d * e * e, e * (1 + d * e), d * (1 + d * e), -d * d * e};
}

// Narrows [begin, end) to the whole x for which 0 <= start + step * x < limit.
void KeepInside(double start, double step, int limit, int& begin, int& end) {
  if (step == 0) {
    if (start < 0 || start >= limit) end = begin;
    return;
  }
  const auto crossing = [&](double edge) {
    const double x = (edge - start) / step;
    return static_cast<int>(std::clamp<double>(step > 0 ? std::ceil(x) : std::floor(x) + 1, begin, end));
  };
  const int at_zero = crossing(0);
  const int at_limit = crossing(limit);
  begin = std::min(at_zero, at_limit);
  end = std::max(at_zero, at_limit);
}

int64_t Fixed(double value) { return std::llrint(value * kOnePixel); }

// Where the first of the four taps for a point lies in the bordered copy. Half a phase makes it round.
int64_t FirstTap(double point) { return Fixed(point - 1.5 + kBorder + 0.5 / kPhases); }

}  // namespace

Affine Rotation(double degrees, Size size) {
  const double cosine = std::cos(degrees * std::numbers::pi / 180);
  const double sine = std::sin(degrees * std::numbers::pi / 180);
  const double x = size.width / 2.0;
  const double y = size.height / 2.0;
  return {cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y};
}

Warper::Warper(const PixelLoops& loops, Filter filter, Colour fill) : loops_(loops), fill_(fill) {
  for (int phase = 0; phase < kPhases; ++phase) {
    const std::array<double, 4> exact = WeightsAt(static_cast<double>(phase) / kPhases, filter);
    int16_t* weights = &phases_[4 * phase];
    for (int tap = 0; tap < 4; ++tap)
      weights[tap] = static_cast<int16_t>(std::lrint(exact[tap] * (1 << kWarpBits)));
    // Results are rounded down, so a flat colour survives only if the sum is exact.
    weights[1] = static_cast<int16_t>((1 << kWarpBits) - weights[0] - weights[2] - weights[3]);
  }
}

View Warper::CopyWithBorder(const View& image) {
  const auto [width, height] = image.size;
  const Size size{width + 2 * kBorder, height + 2 * kBorder};
  const View copy{copy_.Get(size.pixels() * kChannels + kOverread), size, size.width * kChannels};
  for (int y = 0; y < size.height; ++y) {
    const uint8_t* from = image.row(std::clamp(y - kBorder, 0, height - 1));
    uint8_t* to = copy.row(y);
    std::memcpy(to + kBorder * kChannels, from, width * kChannels);
    for (int x = 0; x < kBorder; ++x) {
      std::memcpy(to + x * kChannels, from, kChannels);
      std::memcpy(to + (kBorder + width + x) * kChannels, from + (width - 1) * kChannels, kChannels);
    }
  }
  return copy;
}

void Warper::Sample(const View& source, const Walk& walk, int pixels, uint8_t* to) const {
  const int across = PhaseOf(walk.x);
  const int down = PhaseOf(walk.y);
  if (walk.step_x != kOnePixel || walk.step_y != 0 || (across != 0 && down != 0)) {
    loops_.warp(source, walk, phases_.data(), pixels, to);
    return;
  }
  // A row that is only moved along one axis has the same four weights for every byte.
  const uint8_t* corner = CornerOf(walk, source.data, source.stride);
  const Weights weights{&phases_[4 * (across + down)], 4, kWarpBits, 0};
  if (down == 0) {
    loops_.mix_rows(corner + source.stride, kChannels, weights, pixels * kChannels, to);
  } else {
    loops_.mix_rows(corner + kChannels, source.stride, weights, pixels * kChannels, to);
  }
}

void Warper::Warp(const Affine& map, const View& image) {
  const auto [width, height] = image.size;
  const View source = CopyWithBorder(image);
  uint8_t* filled = filled_row_.Get(width * kChannels);
  for (int x = 0; x < width; ++x) std::memcpy(filled + x * kChannels, fill_.data(), kChannels);
  for (int y = 0; y < height; ++y) {
    const double start_x = map.xx * 0.5 + map.xy * (y + 0.5) + map.x0;
    const double start_y = map.yx * 0.5 + map.yy * (y + 0.5) + map.y0;
    int begin = 0;
    int end = width;
    KeepInside(start_x, map.xx, width, begin, end);
    KeepInside(start_y, map.yx, height, begin, end);
    uint8_t* row = image.row(y);
    std::memcpy(row, filled, begin * kChannels);
    std::memcpy(row + end * kChannels, filled, (width - end) * kChannels);
    if (begin == end) continue;
    const Walk walk{FirstTap(start_x + map.xx * begin), FirstTap(start_y + map.yx * begin), Fixed(map.xx),
                    Fixed(map.yx)};
    Sample(source, walk, end - begin, row + begin * kChannels);
  }
}

}  // namespace sluice::image
