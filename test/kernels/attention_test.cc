// The op table shows that kernels drop what kernels/shared/attention_math.h says. This shows that to be
// random.
#include <gtest/gtest.h>

#include <cmath>

#include "kernels/shared/attention_math.h"

namespace sluice::test {
namespace {

TEST(AttentionDropout, IsUnbiasedAndIndependentAlongEveryAxis) {
  constexpr int64_t kSide = 256;
  constexpr double kRate = 0.1;
  const AttentionGeometry geometry{.heads = 2, .queries = kSide, .dropout = {.key = 5, .all_heads = 2}};
  struct Index {
    int64_t step = 0;
    int64_t head = 0;
    int64_t query = 0;
    uint32_t key = 0;
  };
  // With a mean of 0 and a variance of 1.
  const auto dropped = [&](const Index& at) {
    const DropoutSeed seed = geometry.SeedOf(geometry.DropoutKey(&at.step), at.head, at.query);
    const bool drop = DropoutDraw(seed.start, seed.stride, at.key) < kRate * kDropoutDraws;
    return ((drop ? 1 : 0) - kRate) / std::sqrt(kRate * (1 - kRate));
  };
  // Each sum has a standard deviation of kSide.
  for (const Index& shift :
       {Index{.step = 1}, {.head = 1}, {.head = 2}, {.query = 1}, {.key = 1}, {.key = 2}, {.key = 256}}) {
    double sum = 0;
    double products = 0;
    for (int64_t query = 0; query < kSide; ++query) {
      for (uint32_t key = 0; key < kSide; ++key) {
        const double other = dropped({shift.step, shift.head, query + shift.query, key + shift.key});
        sum += other;
        products += other * dropped({0, 0, query, key});
      }
    }
    EXPECT_LT(std::abs(sum), 4 * kSide);
    EXPECT_LT(std::abs(products), 4 * kSide);
  }
}

}  // namespace
}  // namespace sluice::test
