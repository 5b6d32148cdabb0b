// Attention with grouped heads and masks, on ranks that do and do not divide its key heads.
#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

constexpr int64_t kSamples = 4;
constexpr int64_t kLength = 6;
constexpr int64_t kWidth = 8;

// With three query heads for each key head.
Example GroupedExample(int64_t key_heads) {
  JobBuilder job = CpuJob([key_heads](const Scope& scope, const Inputs& in) -> Outputs {
    const int64_t samples = in["x"].dim(0);
    const auto project = [&](const char* name, int64_t heads) {
      const Value rows = nn::Linear(scope / name, in["x"], heads * kWidth);
      return Transpose(Reshape(rows, {samples, kLength, heads, kWidth}), {0, 2, 1, 3});
    };
    const Value q = project("q", 3 * key_heads);
    const Value k = project("k", key_heads);
    const Value v = project("v", key_heads);
    const Value mixed = nn::Attention(scope, q, k, v,
                                      {.causal = true,
                                       .dropout = 0.1,
                                       .window = 3,
                                       .query_segments = in["documents"],
                                       .key_segments = in["documents"],
                                       .offsets = in["offsets"]});
    const Value y =
        nn::Linear(scope / "o", Reshape(Transpose(mixed, {0, 2, 1, 3}), {samples, kLength, -1}), kWidth);
    return {{"loss", Mean(y * in["x"])}, {"logits", y}, {"correct", Sum(y)}};
  });
  const Tensors inputs{
      {"x", Noise("x", {kSamples, kLength, kWidth})},
      {"documents", Tensor::Of<int32_t>({kSamples, kLength}, {1, 1, 0, 0, 0, 0, 2, 2, 2, 2, 2, 2,
                                                              5, 3, 3, 3, 5, 5, 0, 0, 0, 0, 1, 1})},
      {"offsets", Tensor::Of<int64_t>({kSamples}, {0, 1, 0, 2})}};
  for (const auto& [name, tensor] : inputs) job.Input(name, tensor.shape(), tensor.dtype());
  return {job.Minimize("loss", kExampleSgd).Timeout(60), inputs};
}

TEST(GroupedAttention, MatchesOneRank) {
  for (const int64_t key_heads : {1, 2, 3}) {
    const Example example = GroupedExample(key_heads);
    const Tensors expected = Train(example, {});
    for (const auto& [ranks, tensor] : {std::pair{4, 2}, {3, 3}}) {
      OnRanks(ranks, [&](const Cluster& cluster) {
        EXPECT_TRUE(Near(Train(example, {.tensor = tensor, .micro_batches = 2}, cluster), expected, 1e-5))
            << key_heads << " key heads on " << tensor;
      });
    }
  }
}

TEST(GroupedAttention, GivesEachRankWholeGroups) {
  for (const int64_t key_heads : {4, 3}) {
    const PlanSummary plan = Must(GroupedExample(key_heads).job.Parallelize({.tensor = 2}).Plan(2));
    EXPECT_EQ(CountLines(plan, "attention(f32[4,6,6,8]"), 1) << plan.listing;
    EXPECT_EQ(CountLines(plan, "all_gather") + CountLines(plan, "all_to_all"), 0) << plan.listing;
  }
}

}  // namespace
}  // namespace sluice::test
