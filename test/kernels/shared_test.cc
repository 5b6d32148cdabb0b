// The arithmetic that both back ends share.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>
#include <vector>

#include "kernels/batch_norm_math.h"
#include "kernels/iteration.h"
#include "kernels/random.h"

namespace sluice {
namespace {

TEST(RandomTest, GivesPhiloxsPublishedAnswer) {
  const RandomBlock<uint32_t> block = Philox(0, 0);
  EXPECT_EQ(std::vector(block.values, block.values + kRandomBlock),
            (std::vector<uint32_t>{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
}

// Kolmogorov-Smirnov, at the 0.1% level.
TEST(RandomTest, FollowsItsDistribution) {
  constexpr int kCount = 200000;
  for (const bool normal : {false, true}) {
    std::vector<double> values(kCount);
    for (int i = 0; i < kCount; ++i) values[i] = RandomValue(42, i, normal);
    std::ranges::sort(values);
    double distance = 0;
    for (int i = 0; i < kCount; ++i) {
      const double expected = normal ? std::erfc(-values[i] / std::numbers::sqrt2) / 2 : values[i];
      distance = std::max(distance, std::abs(expected - (i + 0.5) / kCount));
    }
    EXPECT_LT(distance, 1.95 / std::sqrt(kCount)) << "normal: " << normal;
  }
}

TEST(RandomTest, HasAnotherKeyForEachNameAndStep) {
  std::set<uint64_t> keys;
  for (uint64_t key = 0; key < 30; ++key) {
    for (int64_t step = 0; step < 30; ++step) keys.insert({key, KeyAtStep(key, step)});
  }
  EXPECT_EQ(keys.size(), 30 + 30 * 30);
}

TEST(RandomTest, HasBoxMullersRadiusOutToTheTails) {
  for (const uint32_t bits : {0U, 0x100U, 0x12345600U, 0xB504F300U, 0xFFFFFE00U, 0xFFFFFFFFU}) {
    const double radius = std::sqrt(-2 * std::log(std::ldexp((bits >> 8) + 1, -24)));
    float first = 0;
    float second = 0;
    random_internal::NormalPair(bits, bits * 2654435761U, first, second);
    EXPECT_NEAR(std::hypot(first, second), radius, 3e-6 * radius) << bits;
  }
}

TEST(BatchNormMathTest, GivesTheStatisticsOfOneTwoThreeSix) {
  const ChannelStats stats = StatsFromMoments(12, 50, 4, 0.5);
  EXPECT_DOUBLE_EQ(stats.variance, 3.5);
  EXPECT_DOUBLE_EQ(MeanShare(stats, 4, 4), 3);
  EXPECT_DOUBLE_EQ(VarianceShare(stats, 4, 4), 14.0 / 3);
  EXPECT_FLOAT_EQ(Normalizer(stats, 2, 1)(6), 4);
}

TEST(IterationTest, JoinsTheAxesThatEveryOperandAllows) {
  const TensorType image{DType::kF32, {8, 16, 5, 7}, Layout::ChannelsLast(4)};
  const LoopNest per_channel = BroadcastLoops(image, {image, {DType::kF32, {16, 1, 1}}});
  EXPECT_EQ(per_channel.sizes, (Shape{280, 16}));
  EXPECT_EQ(per_channel.strides, (std::vector<Strides>{{16, 1}, {0, 1}}));
  const LoopNest relayout = BroadcastLoops(image, {{DType::kF32, image.shape}});
  EXPECT_EQ(relayout.sizes, (Shape{8, 35, 16}));
  EXPECT_EQ(relayout.strides, (std::vector<Strides>{{560, 1, 35}}));
}

}  // namespace
}  // namespace sluice
