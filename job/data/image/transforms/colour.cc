#include "job/data/image/transforms/colour.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

namespace sluice::image {
namespace {

constexpr int kLevels = 256;
using Table = std::array<uint8_t, kLevels>;
using Histogram = std::array<int, kLevels>;

int64_t BytesOf(const View& image) { return image.size.pixels() * kChannels; }

// Calls `function` for each level in turn.
template <typename Function>
Table Tabulate(Function function) {
  Table table;
  for (int level = 0; level < kLevels; ++level) {
    table[level] = static_cast<uint8_t>(std::clamp<int64_t>(function(level), 0, kLevels - 1));
  }
  return table;
}

void LookUp(const Table& red, const Table& green, const Table& blue, const View& image) {
  for (uint8_t *at = image.data, *end = at + BytesOf(image); at != end; at += kChannels) {
    const uint8_t r = red[at[0]];
    const uint8_t g = green[at[1]];
    const uint8_t b = blue[at[2]];
    at[0] = r;
    at[1] = g;
    at[2] = b;
  }
}

void LookUp(const Table& table, const View& image) { LookUp(table, table, table, image); }

// Gives each channel the table that `make` finds from its histogram and its least and greatest level.
void LookUpByHistogram(Table (*make)(const Histogram&, int, int), const View& image) {
  std::array<Histogram, kChannels> counts{};
  for (const uint8_t *at = image.data, *end = at + BytesOf(image); at != end; at += kChannels) {
    ++counts[0][at[0]];
    ++counts[1][at[1]];
    ++counts[2][at[2]];
  }
  const auto table = [&](const Histogram& channel) {
    int least = 0;
    int greatest = kLevels - 1;
    while (channel[least] == 0) ++least;
    while (channel[greatest] == 0) --greatest;
    return make(channel, least, greatest);
  };
  LookUp(table(counts[0]), table(counts[1]), table(counts[2]), image);
}

Table Unchanged() {
  return Tabulate([](int level) { return level; });
}

Table Stretched(const Histogram& /*counts*/, int least, int greatest) {
  if (least == greatest) return Unchanged();
  const double scale = 255.0 / (greatest - least);
  return Tabulate([&](int level) { return static_cast<int>(level * scale - least * scale); });
}

Table Flattened(const Histogram& counts, int /*least*/, int greatest) {
  const int step = std::accumulate(counts.begin(), counts.begin() + greatest, 0) / (kLevels - 1);
  if (step == 0) return Unchanged();
  int below = step / 2;
  return Tabulate([&](int level) {
    const int flattened = below / step;
    below += counts[level];
    return flattened;
  });
}

}  // namespace

void AutoContrast(const View& image) { LookUpByHistogram(Stretched, image); }

void Equalize(const View& image) { LookUpByHistogram(Flattened, image); }

void Posterize(int bits, const View& image) {
  LookUp(Tabulate([&](int level) { return level & (0xFF00 >> bits); }), image);
}

void Solarize(int threshold, const View& image) {
  LookUp(Tabulate([&](int level) { return level < threshold ? level : 255 - level; }), image);
}

void SolarizeAdd(int amount, const View& image) {
  LookUp(Tabulate([&](int level) { return level < 128 ? level + amount : level; }), image);
}

uint8_t* Enhancer::Grey(const View& image) {
  uint8_t* grey = base_.Get(BytesOf(image));
  loops_.grey(image.data, image.size.pixels(), grey);
  return grey;
}

void Enhancer::BlendWithLevel(int level, float factor, const View& image) {
  uint8_t* row = base_.Get(image.stride);
  std::memset(row, level, image.stride);
  for (int y = 0; y < image.size.height; ++y) loops_.blend(row, factor, image.stride, image.row(y));
}

void Enhancer::Saturation(float factor, const View& image) {
  loops_.blend(Grey(image), factor, BytesOf(image), image.data);
}

void Enhancer::Contrast(float factor, const View& image) {
  const uint8_t* grey = Grey(image);
  const int64_t pixels = image.size.pixels();
  int64_t sum = 0;
  for (int64_t i = 0; i < pixels; ++i) sum += grey[i * kChannels];
  BlendWithLevel(static_cast<int>((sum + pixels / 2) / pixels), factor, image);
}

void Enhancer::Brightness(float factor, const View& image) { BlendWithLevel(0, factor, image); }

void Enhancer::Sharpness(float factor, const View& image) {
  const View smooth{base_.Get(BytesOf(image)), image.size, image.stride};
  std::memcpy(smooth.data, image.data, BytesOf(image));  // The outermost pixels stay as they are.
  for (int y = 1; y < image.size.height - 1; ++y) {
    loops_.smooth(image.row(y) + kChannels, image.stride, (image.size.width - 2) * kChannels,
                  smooth.row(y) + kChannels);
  }
  loops_.blend(smooth.data, factor, BytesOf(image), image.data);
}

}  // namespace sluice::image
