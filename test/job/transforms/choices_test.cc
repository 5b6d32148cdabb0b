// The distributions of the random choices, against samples from timm.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "job/data/image/transforms/crops.h"
#include "job/data/image/transforms/noise.h"
#include "job/data/image/transforms/rand_augment.h"
#include "test/job/transforms/support.h"

namespace sluice::image::test {
namespace {

constexpr int kKeys = 40000;

// Kolmogorov and Smirnov's test. A true sample of this size fails it less than once in 1,000 times.
void ExpectDistribution(const std::string& name, const std::vector<double>& sample) {
  const Tensor expected = Expected("distribution " + name);
  for (int64_t i = 0; i < expected.size(); i += 2) {
    const double point = expected.At(i);
    const auto count = std::ranges::count_if(sample, [&](double value) { return value <= point; });
    EXPECT_NEAR(count / static_cast<double>(sample.size()), expected.At(i + 1), 0.011)
        << name << " at " << point;
  }
}

void ExpectBoxes(const std::string& name, Box (*draw)(Size, Random&), Size image) {
  std::map<std::string, std::vector<double>> samples;
  for (int key = 0; key < kKeys; ++key) {
    Random random(key);
    const auto [left, top, width, height] = draw(image, random);
    ASSERT_TRUE(left >= 0 && top >= 0 && left + width <= image.width && top + height <= image.height);
    samples[" left"].push_back(left);
    samples[" top"].push_back(top);
    samples[" width"].push_back(width);
    samples[" height"].push_back(height);
    samples[" area"].push_back(width * height);
  }
  for (const auto& [part, sample] : samples) ExpectDistribution(name + part, sample);
}

TEST(Choices, CropsAreTimms) {
  ExpectBoxes("crop 500", DrawCrop, {500, 375});
  ExpectBoxes("crop 60", DrawCrop, {60, 400});   // Often the fallback.
  ExpectBoxes("crop 900", DrawCrop, {900, 31});  // Always.
}

TEST(Choices, ErasuresAreTimms) { ExpectBoxes("erasure", DrawErasure, {224, 160}); }

TEST(Choices, AugmentationsAreTimms) {
  std::vector<double> counts(kKeys);
  std::vector<double> operations;
  std::vector<double> magnitudes;
  for (int key = 0; key < kKeys; ++key) {
    Random random(key);
    for (int draw = 0; draw < kAugmentationDraws; ++draw) {
      const std::optional<Augmentation> drawn = DrawAugmentation(random);
      if (!drawn) continue;
      ++counts[key];
      operations.push_back(static_cast<int>(drawn->operation));
      magnitudes.push_back(drawn->negative ? -drawn->magnitude : drawn->magnitude);
    }
  }
  ExpectDistribution("operations per image", counts);
  ExpectDistribution("operation", operations);
  ExpectDistribution("magnitude", magnitudes);
}

TEST(Choices, ShiftsAreUniform) {
  std::map<std::tuple<int, int, bool>, int> counts;
  for (int key = 0; key < kKeys; ++key) {
    const auto [dx, dy, flip] = DrawShift(key, 2);
    ASSERT_LE(std::max(std::abs(dx), std::abs(dy)), 2);
    ++counts[{dx, dy, flip}];
  }
  EXPECT_EQ(counts.size(), 50);
  for (const auto& [shift, count] : counts) EXPECT_NEAR(count, kKeys / 50.0, 4 * std::sqrt(kKeys / 50.0));
}

TEST(Choices, NoiseIsStandardNormalAndIndependent) {
  Picture picture(Size{501, 400});
  Random random(3);
  FillWithNoise(picture.view(), random);
  const auto mean_of_product = [&](std::initializer_list<int> lags) {
    const int64_t count = std::ssize(picture.bytes) - std::max(lags);
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      double product = 1;
      for (const int lag : lags) product *= (picture.bytes[i + lag] - kNoiseZero) * kNoiseStep;
      sum += product;
    }
    return sum / static_cast<double>(count);
  };
  // Each to four standard errors.
  EXPECT_NEAR(mean_of_product({0}), 0, 0.005);
  EXPECT_NEAR(mean_of_product({0, 0}), 1, 0.007);
  EXPECT_NEAR(mean_of_product({0, 0, 0, 0}), 3, 0.05);
  for (const int lag : {1, 2, 8, 501 * kChannels}) EXPECT_NEAR(mean_of_product({0, lag}), 0, 0.005) << lag;
}

TEST(Choices, AReducedCropStaysTwiceTheOutput) {
  EXPECT_EQ(MaxReduction({0, 0, 10, 10}, {224, 224}), 1);
  EXPECT_EQ(MaxReduction({0, 0, 2000, 895}, {224, 224}), 1);
  EXPECT_EQ(MaxReduction({0, 0, 896, 896}, {224, 224}), 2);
  EXPECT_EQ(MaxReduction({0, 0, 800, 800}, {50, 100}), 4);
}

}  // namespace
}  // namespace sluice::image::test
