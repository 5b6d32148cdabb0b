// The `parallel` block, on real processes.
#include "test/cli/cli_fixture.h"

namespace sluice {
namespace {

using ParallelTest = CliTest;

TEST_F(ParallelTest, AllKindsTogetherMatchOneRank) {
  std::string text;
  for (int number = 0; number < 60; ++number) text += std::to_string(number * number) + " ";
  WriteBytes("text.txt", text);
  WriteBytes("job.yaml", R"(
model: {gpt2: {layers: 3, heads: 3, width: 12, context: 7, vocab: 257, dropout: 0.1}}
data:
  train: {tokens: {path: text.txt, format: bytes}}
  eval: {tokens: {path: text.txt, format: bytes}}
  batch: 6
optimizer: {sgd: {lr: 0.2, momentum: 0.9}, clip_norm: 1}
steps: 3
)");
  Train("one", 1);
  Train("many", 8,
        {"parallel={tensor: 2, pipeline: 2, micro_batches: 2, shard: parameters, recompute: true}"});
  for (const std::string key : {"loss", "eval_loss", "count"}) {
    const std::vector<double> expected = Metric("one", key);
    const std::vector<double> actual = Metric("many", key);
    ASSERT_EQ(actual.size(), key == "loss" ? 3 : 1);
    for (size_t row = 0; row < actual.size(); ++row) EXPECT_NEAR(actual[row], expected.at(row), 1e-4) << key;
  }
  const Tensors weights = WeightsOf("many");
  ASSERT_FALSE(weights.empty());
  for (const auto& [name, expected] : WeightsOf("one")) {
    ASSERT_EQ(weights.at(name).shape(), expected.shape()) << name;
    for (int64_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(weights.at(name).At(i), expected.At(i), 1e-4) << name;
  }
}

}  // namespace
}  // namespace sluice
