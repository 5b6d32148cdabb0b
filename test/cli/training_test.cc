// The numbers that `sluice run` gives. Expected values are worked out by hand, or are the one-rank run's.
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "test/cli/cli_fixture.h"

namespace sluice {
namespace {

using Values = std::vector<double>;

void ExpectNear(const Values& actual, const Values& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << "at " << i;
}

Values AllWeights(const std::string& folder) {
  Values values;
  for (const auto& [name, tensor] : WeightsOf(folder)) {
    for (int64_t i = 0; i < tensor.size(); ++i) values.push_back(tensor.At(i));
  }
  return values;
}

class TrainingTest : public CliTest {
 protected:
  void ExpectSameAsOneRank(std::initializer_list<int> rank_counts, const Words& overrides) const {
    Train("one", 1, overrides);
    for (const int ranks : rank_counts) {
      SCOPED_TRACE(absl::StrCat(ranks, " ranks"));
      const std::string out = absl::StrCat("many", ranks);
      Train(out, ranks, overrides);
      ExpectNear(Metric(out, "loss"), Metric("one", "loss"));
      ExpectNear(AllWeights(out), AllWeights("one"));
    }
  }

  // Makes job.yaml fit y = w x + b, from w = b = 0, to the points (1, 2) and (2, 4).
  static void WriteLineFit() {
    Save("line.st",
         {{"input", Tensor::Of<float>({2, 1}, {1, 2})}, {"target", Tensor::Of<float>({2, 1}, {2, 4})}});
    Save("zero.st", {{"0.weight", Tensor(DType::kF16, {1, 1})}, {"0.bias", Tensor(DType::kBF16, {1})}});
    WriteBytes("job.yaml", R"(model: {mlp: {widths: [1, 1]}, weights: zero.st}
data: {train: {tensors: {path: line.st}}, eval: {tensors: {path: line.st}}, batch: 2}
loss: mse
optimizer: {sgd: {lr: 0.1}}
steps: 1
)");
  }
};

TEST_F(TrainingTest, AWindowsJobFileTrainsAlike) {
  Train("plain", 1);
  WriteBytes("job.yaml",
             absl::StrCat("\xef\xbb\xbf", absl::StrReplaceAll(kJob, {{"\n", "\r\n"}, {"0.1", "1e-1"}}),
                          "device: CPU\r\n"));
  Train("windows", 1);
  EXPECT_EQ(Metric("windows", "step"), (Values{1, 2, 3}));
  EXPECT_EQ(AllWeights("windows"), AllWeights("plain"));
}

// The gradient of (b, w) at the start is (-6, -10).
TEST_F(TrainingTest, OptimizerKeysGiveTheUpdatesOfTheirFormulas) {
  WriteLineFit();
  const double norm = std::hypot(6, 10);
  const std::pair<Words, Values> cases[] = {
      {{}, {0.6, 1}},
      {{"optimizer.sgd={lr: 0.1, momentum: 0.5, nesterov: true}"}, {0.9, 1.5}},
      // The second gradient is (-1.8, -3.2).
      {{"optimizer.sgd={lr: 0.1, momentum: 0.5, weight_decay: 1}", "steps=2"}, {1.02, 1.72}},
      {{"optimizer.adamw={lr: 0.1, eps: 2}"}, {0.1 * 6 / 8, 0.1 * 10 / 12}},
      // Without averaging, each step moves by lr, after shrinking by lr * weight_decay.
      {{"optimizer.adamw={lr: 0.5, betas: [0, 0], weight_decay: 1}", "steps=2"}, {0.75, 0.75}},
      {{"optimizer.clip_norm=1"}, {0.6 / norm, 1 / norm}},
      {{"model.freeze=['*.bias']"}, {0, 1}},
  };
  int index = 0;
  for (const auto& [overrides, weights] : cases) {
    const std::string out = absl::StrCat("case", index++);
    SCOPED_TRACE(out);
    Train(out, 2, overrides);
    ExpectNear(AllWeights(out), weights);
  }
  ExpectNear(Metric("case0", "loss"), {10});
  ExpectNear(Metric("case0", "eval_loss"), {(0.4 * 0.4 + 1.4 * 1.4) / 2});
  EXPECT_EQ(Metric("case0", "count"), Values{2});
  EXPECT_EQ(Metric("case0", "accuracy"), Values{});
}

TEST_F(TrainingTest, SchedulesSetTheRate) {
  Train("constant", 1, {"optimizer.schedule.constant.warmup_steps=2"});
  ExpectNear(Metric("constant", "lr"), {0.05, 0.1, 0.1});
  Train("step", 1, {"optimizer.schedule.step={step_size: 2, gamma: 0.5}", "steps=5"});
  ExpectNear(Metric("step", "lr"), {0.1, 0.1, 0.05, 0.05, 0.025});
  Train("cosine", 1, {"optimizer.schedule.cosine={warmup_steps: 1, min_lr: 0.02}", "epochs=2"});
  ExpectNear(Metric("cosine", "lr"), {0.1, 0.1, 0.08, 0.04});
}

TEST_F(TrainingTest, TheSeedChoosesTheOrderUnlessShuffleIsOff) {
  Train("start", 1, {"steps=0"});
  const auto losses = [&](const std::string& seed, const std::string& shuffle) {
    Train(seed + shuffle, 1,
          {"model.weights=start/model.safetensors", "optimizer.sgd.lr=0", "epochs=2", "seed=" + seed,
           "data.shuffle=" + shuffle});
    return Metric(seed + shuffle, "loss");
  };
  const Values in_order = losses("1", "false");
  ASSERT_EQ(in_order.size(), 4);
  EXPECT_EQ(in_order[0], in_order[2]);
  EXPECT_EQ(in_order, losses("2", "false"));
  const Values shuffled = losses("1", "true");
  EXPECT_NE(shuffled.at(0), shuffled.at(2));
  EXPECT_NE(shuffled, losses("2", "true"));
}

TEST_F(TrainingTest, ARankMayHaveNoShareOfTheLastBatch) {
  WriteSamples("train.st", 9);
  ExpectSameAsOneRank({2}, {"epochs=1", "data.drop_last=false"});
  EXPECT_EQ(Metric("many2", "step"), (Values{1, 2}));
}

TEST_F(TrainingTest, TheBatchNeedNotDivide) { ExpectSameAsOneRank({2, 3}, {"data.batch=7", "steps=5"}); }

TEST_F(TrainingTest, SynchronisedBatchNormOnIdxImagesMatchesOneRank) {
  std::string pixels(14 * 8 * 8, 0);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<char>(i * i % 251);
  WriteBytes("x.idx", IdxBytes({14, 8, 8}, pixels));
  WriteBytes("y.idx", IdxBytes({14}, "\1\2\2\1\2\1\1\2\1\2\2\2\1\1"));
  ExpectSameAsOneRank(
      {3}, {"model.resnet={depth: 18, blocks: [1, 1], width: 4, channels: 1, stem: cifar, classes: 3}",
            "data={train: {idx: {images: x.idx, labels: y.idx}}, batch: 7}", "parallel.sync_batch_norm=true",
            "optimizer.sgd.lr=0.01"});
  EXPECT_EQ(WeightsOf("one").at("conv1.weight").shape(), (Shape{4, 1, 3, 3}));
  EXPECT_EQ(WeightsOf("one").at("layer2.0.conv2.weight").shape(), (Shape{8, 8, 3, 3}));
}

TEST_F(TrainingTest, EvaluationIsExactOnAnyNumberOfRanks) {
  // The logits are (0, x), so class 1 wins. Seven of the ten targets that count say so.
  Save("fixed.st", {{"0.weight", Tensor::Of<float>({2, 1}, {0, 1})}, {"0.bias", Tensor(DType::kF32, {2})}});
  Save("train.st", {{"input", Tensor::Of<float>({11, 1}, std::vector<float>(11, 1))},
                    {"target", Tensor::Of<int32_t>({11}, {1, 1, -100, 1, 1, 1, 0, 1, 0, 0, 1})}});
  const double loss = std::log(1 + std::numbers::e) - 0.7;
  for (const int ranks : {1, 3, 4}) {
    const std::string out = absl::StrCat("on", ranks);
    const Outcome outcome = Train(out, ranks,
                                  {"model={mlp: {widths: [1, 2]}, weights: fixed.st}",
                                   "data.eval.tensors.path=train.st", "optimizer.sgd.lr=0"});
    EXPECT_EQ(Metric(out, "count"), Values{10});
    EXPECT_EQ(Metric(out, "accuracy"), Values{0.7});
    ExpectNear(Metric(out, "eval_loss"), {loss});
    EXPECT_TRUE(Mentions(LastLine(outcome.output), {"3 steps in ", "accuracy 70.00% (7 of 10)"}));
  }
}

TEST_F(TrainingTest, EvaluatesAfterEachEpochOrAsAsked) {
  const std::string eval = "data.eval.tensors.path=train.st";
  Train("epochs", 1, {eval, "epochs=2"});
  EXPECT_EQ(Metric("epochs", "step"), (Values{1, 2, 2, 3, 4, 4}));
  Train("every", 1, {eval, "steps=4", "eval_every=3"});
  EXPECT_EQ(Metric("every", "step"), (Values{1, 2, 3, 3, 4, 4}));
  EXPECT_EQ(Metric("every", "count"), (Values{21, 21}));
  EXPECT_EQ(AllWeights("every"), AllWeights("epochs"));
}

TEST_F(TrainingTest, AShortRunThatDivergesLeavesValidJsonAndNoModel) {
  WriteLineFit();
  const Outcome outcome = Sluice(RunWords("out", 1, {"optimizer.sgd.lr=1e30", "steps=4"}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(std::isnan(Metric("out", "loss").at(3)));
  EXPECT_TRUE(
      Mentions(outcome.output, {"warning: the loss is inf at step 2", "; in step 2, the op ", "gave inf"}));
  EXPECT_EQ(FilesOfRun("out"),
            (Words{"checkpoints", "events.out.tfevents", "job.yaml", "logs", "metrics.jsonl"}));
  EXPECT_EQ(ListFolder("out/checkpoints"), Words());
}

TEST_F(TrainingTest, SyntheticDataIsOneBatchThatTheModelLearns) {
  Train("out", 2,
        {"data.train.synthetic.shape=[4]", "data.eval.synthetic.shape=[4]", "model.mlp.widths=[4, 64, 3]",
         "steps=200"});
  EXPECT_EQ(Metric("out", "count"), Values{8});
  EXPECT_EQ(Metric("out", "accuracy"), Values{1});
}

}  // namespace
}  // namespace sluice
