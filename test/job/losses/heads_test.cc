// A head in pieces trains as one whose logits are whole, which other tests compare with PyTorch.
#include <random>

#include "absl/strings/str_cat.h"
#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

constexpr int64_t kVocabulary = 1031;
constexpr models::Gpt2Options kWordyGpt2{
    .layers = 2, .heads = 2, .width = 8, .context = 7, .vocab = kVocabulary};

// About so many `percent` of them are ignored, and all of the first sample's.
Tensor Words(const Shape& shape, unsigned seed, unsigned percent = 0) {
  std::mt19937 random(seed);
  std::vector<int64_t> words(ElementCount(shape));
  for (int64_t& word : words)
    word = random() % 100 < percent ? kIgnoredTarget : static_cast<int64_t>(random() % kVocabulary);
  if (percent > 0) std::fill_n(words.begin(), shape.back(), kIgnoredTarget);
  return Tensor::Of(shape, words);
}

Example Speaker(const Model& model, const Shape& shape = {8, 7}) {
  JobBuilder job = CpuJob(model).Input("x", shape, DType::kI64).Input("y", shape, DType::kI64).Timeout(60);
  return {job.Minimize("loss", kExampleSgd), {{"x", Words(shape, 1)}, {"y", Words(shape, 2, 30)}}};
}

Example TiedGpt2(const Shape& shape = {8, 7}) {
  return Speaker(
      [](const Scope& scope, const Inputs& in) {
        return Classification(scope, models::Gpt2(scope, in["x"], kWordyGpt2), in["y"]);
      },
      shape);
}

Value Hidden(const Scope& scope, Value words) {
  return Tanh(nn::Linear(scope / "fc", nn::Embedding(scope / "table", words, kVocabulary, 6), 10));
}

Example WithBias(const CrossEntropyOptions& options, const Shape& shape = {8, 7}) {
  return Speaker(
      [=](const Scope& scope, const Inputs& in) {
        return Classification(scope, nn::Linear(scope / "head", Hidden(scope, in["x"]), kVocabulary), in["y"],
                              options);
      },
      shape);
}

// The weights after three steps, their losses, and an evaluation.
Tensors Outcome(const Example& example, const Parallel& parallel = {}, const Cluster& cluster = {}) {
  Program program = Must(JobBuilder(example.job).Parallelize(parallel).Compile(cluster));
  Tensors all;
  for (int step = 0; step < 3; ++step)
    all[absl::StrCat("loss ", step)] = Must(Must(program.Step(example.inputs)).Get("loss"));
  const Results evaluated = Must(program.Evaluate(example.inputs));
  for (const char* name : {"loss", "correct"}) all[name] = Must(evaluated.Get(name));
  all.merge(Must(program.Weights()));
  return all;
}

Example Whole(Example example) {
  example.job.DisablePass("heads");
  return example;
}

int HeadsOf(const PlanSummary& plan) { return CountLines(plan, "head("); }

void ExpectAlike(const Example& example, int heads = 1, double tolerance = 1e-5) {
  EXPECT_EQ(HeadsOf(Must(example.job.Plan())), heads);
  EXPECT_TRUE(Near(Outcome(example), Outcome(Whole(example)), tolerance));
}

TEST(Heads, MayBeTied) { ExpectAlike(TiedGpt2()); }

TEST(Heads, MayHaveABiasAndSeveralPieces) { ExpectAlike(WithBias({}, {12, 100})); }

TEST(Heads, MaySmoothLabels) { ExpectAlike(WithBias({.label_smoothing = 0.3})); }

TEST(Heads, MayWeighClasses) { ExpectAlike(WithBias({.class_weights = ValuesOf(Words({kVocabulary}, 3))})); }

TEST(Heads, MayHaveNoTarget) {
  Example example = WithBias({});
  example.inputs["y"] = Words({8, 7}, 2, 100);
  ExpectAlike(example);
}

TEST(Heads, ReadAWeightAsItIsStored) {
  for (const bool frozen : {true, false}) {
    Example example = WithBias({});
    example.job.StoreParameters("head.weight", DType::kBF16);
    if (frozen) example.job.Freeze("head.*");
    // A trained weight may be rounded to its neighbour.
    ExpectAlike(example, 1, frozen ? 1e-5 : 0x1p-8);
    EXPECT_EQ(CountLines(Must(example.job.Plan()), "f32[1031,10]") == 0, frozen);
  }
}

TEST(Heads, FollowMixedPrecision) {
  for (const auto& [precision, rounding] :
       {std::pair{Precision::kBf16, 0x1p-8}, {Precision::kF16, 0x1p-11}}) {
    for (Example example : {TiedGpt2(), WithBias({.label_smoothing = 0.3})}) {
      example.job.MixedPrecision(precision);
      ExpectAlike(example, 1, rounding);
    }
  }
}

// The gradient of each loss needs the other loss, so neither head can find its own in one pass.
TEST(Heads, RunTwiceIfTheirGradientsNeedTheLosses) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value hidden = Hidden(scope, in["x"]);
    const Value first =
        MatMul(hidden, scope.Parameter("first", {10, kVocabulary}, Initializer::Uniform(-1, 1)));
    const Value second = nn::Linear(scope / "second", hidden, kVocabulary);
    return {{"loss", CrossEntropy(first, in["y"]) * CrossEntropy(second, in["x"]) / 7},
            {"correct", CountCorrect(first, in["y"])}};
  };
  ExpectAlike(Speaker(model), 4);
}

TEST(Heads, StayWholeIfMoreReadsTheLogits) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value logits = nn::Linear(scope / "head", Hidden(scope, in["x"]), kVocabulary);
    return {{"loss", CrossEntropy(logits, in["y"]) + Mean(logits * logits)},
            {"correct", CountCorrect(logits, in["y"])}};
  };
  EXPECT_EQ(HeadsOf(Must(Speaker(model).job.Plan())), 0);
}

TEST(Heads, TrainAlikeOnAnyLayout) {
  const std::pair<int, Parallel> layouts[] = {
      {3, {}},
      {3, {.tensor = 3}},
      {2, {.pipeline = 2, .micro_batches = 4}},
      {2, {.micro_batches = 2, .shard = Shard::kParameters, .recompute = true}},
      {8, {.tensor = 2, .pipeline = 2, .micro_batches = 2, .shard = Shard::kGradients, .recompute = true}}};
  for (const Example& example : {TiedGpt2(), WithBias({.label_smoothing = 0.3})}) {
    const Tensors expected = Outcome(Whole(example));
    for (const auto& layout : layouts) {
      OnRanks(layout.first, [&](const Cluster& cluster) {
        EXPECT_TRUE(Near(Outcome(example, layout.second, cluster), expected, 1e-5))
            << layout.first << " ranks";
      });
    }
  }
}

TEST(Heads, NeverHoldTheLogitsOfABatch) {
  const models::Gpt2Options options{.layers = 2, .heads = 2, .width = 16, .context = 512, .vocab = 50'000};
  const Model model = [&](const Scope& scope, const Inputs& in) {
    return Classification(scope, models::Gpt2(scope, in["x"], options), in["y"]);
  };
  const std::pair<int, Parallel> layouts[] = {{1, {}},
                                              {2, {.tensor = 2}},
                                              {2, {.pipeline = 2, .micro_batches = 2}},
                                              {2, {.shard = Shard::kParameters, .recompute = true}}};
  for (const auto& [ranks, parallel] : layouts) {
    JobBuilder job = Speaker(model, {32, 512}).job.Prepare(Mode::kEvaluate, 32).Parallelize(parallel);
    const PlanSummary pieces = Must(job.Plan(ranks));
    const PlanSummary whole = Must(job.DisablePass("heads").Plan(ranks));
    EXPECT_LT(pieces.arena_bytes, whole.arena_bytes / 8) << ranks << " ranks";
    EXPECT_LE(pieces.sent_bytes, whole.sent_bytes) << ranks << " ranks";
  }
}

}  // namespace
}  // namespace sluice::test
