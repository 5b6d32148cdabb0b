// Indices that the model computes are checked too.
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

Value ColumnOf(Value x, int64_t column) { return Reshape(Slice(x, 1, column, column + 1), {x.shape()[0]}); }

// Each sample is a user, an item, and a class that counts from 1.
Outputs Towers(const Scope& scope, const Inputs& in) {
  const Value user = nn::Embedding(scope / "user", ColumnOf(in["x"], 0), 10, 4);
  const Value hidden = nn::Linear(scope / "blocks" / "0", user, 4);
  const Value item = nn::Embedding(scope / "item", ColumnOf(in["x"], 1), 20, 4);
  const Value logits = nn::Linear(scope / "blocks" / "1", hidden * item, 4);
  return {{"loss", CrossEntropy(logits, ColumnOf(in["x"], 2) - 1)}};
}

Tensors SamplesEndingIn(int64_t user, int64_t item, int64_t label) {
  return {
      {"x", Tensor::Of<int64_t>({4, 3}, {0, 0, 1, 9, 19, 4, 5, 5, kIgnoredTarget + 1, user, item, label})}};
}

// Only the gradient looks the item up.
Outputs ScaledInTheGradient(const Scope& scope, const Inputs& in) {
  const CustomOp scaled{.name = "scaled",
                        .forward = [](const std::vector<Value>& x) { return x[0]; },
                        .gradient = [&](const std::vector<Value>& x, Value /*y*/, Value dy) -> Gradients {
                          const Value scales =
                              scope.Constant(Tensor::Of<float>({20, 1}, std::vector(20, 2.0F)));
                          return {dy * Gather(scales, x[1], 0), std::nullopt};
                        }};
  const Value first = nn::Linear(scope / "blocks" / "0", Cast(in["x"], DType::kF32), 4);
  const Value second = nn::Linear(scope / "blocks" / "1", scaled({first, ColumnOf(in["x"], 1)}), 4);
  return {{"loss", Mean(second * second)}};
}

void ExpectEveryRankOfEveryLayoutToStop(const Model& model, const std::string& place) {
  const std::pair<int, Parallel> layouts[] = {
      {1, {}}, {2, {.micro_batches = 2}}, {2, {.tensor = 2}}, {2, {.pipeline = 2, .micro_batches = 2}}};
  for (const auto& [ranks, parallel] : layouts) {
    const JobBuilder job =
        CpuJob(model).Input("x", {4, 3}, DType::kI64).Minimize("loss", Sgd{.lr = 0.1}).Parallelize(parallel);
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Must(job.Compile(cluster));
      const Results sound = Must(program.Step(SamplesEndingIn(1, 2, 3)));
      EXPECT_GT(Must(sound.Number("loss")), 0);
      EXPECT_EQ(sound.Get("other").status().message().find("verdict"), std::string::npos);
      Must(cluster.Agree(absl::OkStatus()));
      absl::Status status = program.Step(SamplesEndingIn(1, 20, 3)).status();
      status.Update(program.Wait());
      EXPECT_TRUE(Refused(status, {place, "index 20", "size 20"}));
      EXPECT_FALSE(program.Weights().ok());
    });
  }
}

TEST(ComputedIndices, StopEveryRankOfEveryLayout) {
  ExpectEveryRankOfEveryLayoutToStop(Towers, "item (indices_test.cc:");
}

TEST(ComputedIndices, AreCheckedInAnOpsOwnGradient) {
  ExpectEveryRankOfEveryLayoutToStop(ScaledInTheGradient, "indices_test.cc:");
}

TEST(ComputedIndices, FailOneCallOfAPredictorWithTheFirstFault) {
  const Predictor predictor = Must(CpuJob(Towers).Input("x", {4, 3}, DType::kI64).CompilePredictor());
  const auto run = [&](const Tensors& inputs) { return predictor.Run(inputs).status(); };
  EXPECT_TRUE(Refused(run(SamplesEndingIn(10, 500, 9)), {"user (", "index 10 ", "size 10"}));
  EXPECT_TRUE(Refused(run(SamplesEndingIn(-1, 0, 1)), {"user (", "index -1 "}));
  EXPECT_TRUE(Refused(run(SamplesEndingIn(0, INT64_MIN, 1)), {"item (", "index -549755813887 or beyond"}));
  EXPECT_TRUE(Refused(run(SamplesEndingIn(0, INT64_MAX, 1)), {"item (", "index 549755813887 or beyond"}));
  EXPECT_TRUE(Refused(run(SamplesEndingIn(0, 0, 5)), {"the class 4", "0 to 3"}));
  EXPECT_EQ(Must(predictor.Run(SamplesEndingIn(0, 0, 1))).size(), 1);
}

TEST(ComputedIndices, MayCountFromTheEndInGather) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"y", Gather(scope.Constant(Tensor::Of<float>({3}, {5, 6, 7})), -in["i"], 0)}};
  };
  const Predictor predictor = Must(CpuJob(model).Input("i", {2}, DType::kI32).CompilePredictor());
  const auto run = [&](int32_t i) { return predictor.Run({{"i", Tensor::Of<int32_t>({2}, {-2, i})}}); };
  EXPECT_EQ(ValuesOf(Must(run(3)).at("y")), (std::vector<double>{7, 5}));
  EXPECT_TRUE(Refused(run(4).status(), {"index -4", "size 3"}));
}

}  // namespace
}  // namespace sluice::test
