#include "job/data/image/mixing.h"

#include <algorithm>
#include <cmath>

#include "job/data/image/transforms/random.h"
#include "job/data/image/transforms/vector/loops.h"

namespace sluice::image {
namespace {

// The logarithm of a gamma variate, by Marsaglia and Tsang's method. For a small alpha the variate itself
// would underflow.
double LogGamma(double alpha, Random& random) {
  const auto log_uniform = [&] { return std::log(1 - random.Uniform(0, 1)); };
  const double d = alpha + 2.0 / 3;
  while (true) {
    const double x = random.Normal();
    const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
    if (v > 0 && log_uniform() < x * x / 2 + d - d * v + d * std::log(v))
      return std::log(d * v) + log_uniform() / alpha;
  }
}

}  // namespace

Blend Blend::Draw(double mixup, double cutmix, Size size, uint64_t key) {
  Random random(key);
  Blend blend{.size = size, .cuts = cutmix > 0 && (mixup == 0 || random.Chance(0.5))};
  const double alpha = blend.cuts ? cutmix : mixup;
  const double own = LogGamma(alpha, random);
  const double share = 1 / (1 + std::exp(LogGamma(alpha, random) - own));
  blend.share = static_cast<float>(share);
  if (!blend.cuts) return blend;
  const auto span = [&](int side, int& start, int& length) {
    const int half = static_cast<int>(side * std::sqrt(1 - share)) / 2;
    const int middle = random.Below(side);
    start = std::max(middle - half, 0);
    length = std::min(middle + half, side) - start;
  };
  span(size.height, blend.box.top, blend.box.height);
  span(size.width, blend.box.left, blend.box.width);
  blend.share = static_cast<float>(1 - static_cast<double>(blend.box.width) * blend.box.height /
                                           static_cast<double>(size.pixels()));
  return blend;
}

void Blend::Apply(float* first, float* second, int64_t planes, int64_t depth) const {
  if (!cuts) return ChosenPixelLoops().exchange(first, second, 1 - share, planes * size.pixels() * depth);
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int64_t y = box.top; y < box.top + box.height; ++y) {
      const int64_t at = ((plane * size.height + y) * size.width + box.left) * depth;
      std::swap_ranges(first + at, first + at + box.width * depth, second + at);
    }
  }
}

}  // namespace sluice::image
