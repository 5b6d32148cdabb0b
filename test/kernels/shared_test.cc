// The arithmetic under the kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <set>
#include <vector>

#include "kernels/cpu/vector/element_loops.h"
#include "kernels/shared/iteration.h"
#include "kernels/shared/norm_math.h"
#include "kernels/shared/random.h"
#include "test/kernels/cpu_devices.h"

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

// In units of the last place of the exact result, or 0 or infinity where that is not an ordinary number.
double ErrorOf(float got, double exact) {
  const auto rounded = static_cast<float>(std::abs(exact) < 0x1.ffffffp127 ? exact : exact * INFINITY);
  if (std::isnan(exact) || std::isnan(got)) return std::isnan(exact) && std::isnan(got) ? 0 : INFINITY;
  if (std::signbit(got) != std::signbit(exact)) return INFINITY;
  if (std::isinf(rounded) || exact == 0) return got == rounded ? 0 : INFINITY;
  return std::ldexp(std::abs(got - exact), 23 - std::max(std::ilogb(exact), -126));
}

TEST(VectorMathTest, IsWithinAFewUlpOverAllFloats) {
  std::vector<float> x{0.0F,      -0.0F,    1,        INFINITY, -INFINITY, NAN,
                       0x1p-149F, 88.7228F, 88.7229F, -103.9F,  -104};
  for (uint64_t bits = 1; bits >> 32 == 0; bits += 20011)
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  struct Function {
    ScalarOp op;
    double (*exact)(double);
    double ulp;
    double floor = 0;  // An error up to this is none.
  };
  std::vector<const cpu::VectorCode*> codes = cpu::SupportedVectorCode();
  codes.push_back(&cpu::sixteen_lanes::kVectorCode);
  for (const auto [op, exact, ulp, floor] :
       {Function{ScalarOp::kExp, std::exp, 1.5}, Function{ScalarOp::kLog, std::log, 1.5},
        Function{ScalarOp::kSin, std::sin, 1}, Function{ScalarOp::kCos, std::cos, 1},
        Function{ScalarOp::kTanh, std::tanh, 3}, Function{ScalarOp::kErf, std::erf, 1.5},
        Function{ScalarOp::kLogistic, [](double a) { return 1 / (1 + std::exp(-a)); }, 3, 2e-38},
        Function{ScalarOp::kNormalCdf, [](double a) { return std::erfc(-a / std::sqrt(2.0)) / 2; }, 0,
                 1e-7}}) {
    for (const cpu::VectorCode* code : codes) {
      std::vector<float> y(x.size());
      code->elements->apply(op, true)(y.data(), x.data(), x.data(), x.data(), std::ssize(x));
      for (size_t i = 0; i < x.size(); ++i) {
        if (std::abs(y[i] - exact(x[i])) < floor) continue;
        ASSERT_LE(ErrorOf(y[i], exact(x[i])), ulp) << NameOf(op) << " of " << x[i] << " with " << code->name;
      }
    }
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
