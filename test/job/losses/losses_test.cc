// Cross-entropy, accuracy and embeddings, with the classes on one rank and shared by several.
#include <cmath>
#include <limits>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

Tensor Targets(const std::vector<int64_t>& targets) { return Tensor::Of({std::ssize(targets)}, targets); }

// The parameter is the number of ranks that share the classes.
class SharedClasses : public testing::TestWithParam<int> {
 protected:
  // One step with the logits as the weights, so that it leaves them less their gradient.
  static void Step(const Tensor& logits, const Tensor& targets, DType dtype,
                   const std::function<void(double loss, double correct, const Tensor& moved)>& check) {
    const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      const Value moved = scope.Parameter("moved", logits.shape(), {});
      const Value all = Split(Cast(in["x"] + moved, dtype), 1);
      return {{"loss", CrossEntropy(all, in["y"])}, {"correct", CountCorrect(all, in["y"])}};
    };
    OnRanks(GetParam(), [&](const Cluster& cluster) {
      Program program = Must(CpuJob(model)
                                 .Input("x", logits.shape())
                                 .Input("y", targets.shape(), DType::kI64)
                                 .Minimize("loss", Sgd{.lr = 1})
                                 .Parallelize({.tensor = GetParam()})
                                 .Compile(cluster));
      const Results results = Must(program.Step({{"x", logits}, {"y", targets}}));
      check(Must(results.Number("loss")), Must(results.Number("correct")),
            Must(program.Weights()).at("moved"));
    });
  }
};

TEST_P(SharedClasses, GiveTheSoftmaxLessTheTarget) {
  // The softmaxes are (1, 1, 1, 1) / 4 and (0, 0, e, 1) / (e + 1). The last row is ignored.
  const Tensor logits =
      Tensor::Of<float>({3, 4}, {1e4, 1e4, 1e4, 1e4, -kInf, -kInf, 10001, 1e4, -kInf, -kInf, -kInf, -kInf});
  const auto p = static_cast<float>(std::exp(1) / (std::exp(1) + 1));
  const Tensor expected =
      Tensor::Of<float>({3, 4}, {0.375, -0.125, -0.125, -0.125, 0, 0, -p / 2, p / 2, 0, 0, 0, 0});
  Step(logits, Targets({0, 3, kIgnoredTarget}), DType::kF32,
       [&](double loss, double correct, const Tensor& moved) {
         EXPECT_NEAR(loss, (std::log(4) + std::log(std::exp(1) + 1)) / 2, 1e-6);
         EXPECT_EQ(correct, 1);
         for (int64_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(moved.At(i), expected.At(i), 1e-6) << i;
       });
}

TEST_P(SharedClasses, AreSummedInF32) {
  // In bf16 the sum would stay at 256.
  Step(Tensor(DType::kF32, {1, 1001}), Targets({1000}), DType::kBF16,
       [](double loss, double correct, const Tensor& moved) {
         EXPECT_NEAR(loss, std::log(1001), 1e-6);
         EXPECT_EQ(correct, 0);
         EXPECT_NEAR(moved.At(0), -1.0 / 1001, 0x1p-18);
       });
}

TEST_P(SharedClasses, MayBeFewerThanTheRanks) {
  Step(Tensor::Of<float>({2, 1}, {0.3F, -7}), Targets({0, 0}), DType::kF32,
       [](double loss, double correct, const Tensor& moved) {
         EXPECT_EQ(loss, 0);
         EXPECT_EQ(correct, 2);
         EXPECT_EQ(ValuesOf(moved), (std::vector<double>{0, 0}));
       });
}

TEST_P(SharedClasses, RefuseATargetThatIsNoneOfThem) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(Split(nn::Linear(scope, in["x"], 5), 1), in["y"] - 1000)}};
  };
  const JobBuilder job =
      CpuJob(model).Input("x", {2, 5}).Input("y", {2}, DType::kI64).Parallelize({.tensor = GetParam()});
  for (const int64_t target : {-1, 5}) {
    OnRanks(GetParam(), [&](const Cluster& cluster) {
      Program program = Must(job.Compile(cluster));
      absl::Status status =
          program.Evaluate({{"x", Noise("x", {2, 5})}, {"y", Targets({1000, 1000 + target})}}).status();
      status.Update(program.Wait());
      EXPECT_TRUE(Refused(status, {"the class " + std::to_string(target), "0 to 4"}));
    });
  }
}

TEST_P(SharedClasses, CountTheFirstMaximumAndNanAsOne) {
  const Tensor logits = Tensor::Of<float>({3, 4}, {0, 2, 1, 2, 9, 0, NAN, NAN, -kInf, -kInf, -kInf, -kInf});
  for (const auto& [targets, count] : {std::pair{Targets({1, 2, 0}), 3}, std::pair{Targets({3, 0, 2}), 0}}) {
    Step(logits, targets, DType::kF32,
         [&](double /*loss*/, double correct, const Tensor& /*moved*/) { EXPECT_EQ(correct, count); });
  }
}

TEST_P(SharedClasses, HaveTheirRowsOfAnEmbedding) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Initializer values = Initializer::Values(Tensor::Of<float>({5, 1}, {1, 2, 3, 4, 5}));
    const Value rows = Gather(Split(scope.Parameter("table", {5, 1}, values), 0), in["ids"], 0);
    return {{"loss", Sum(rows * rows)}};
  };
  OnRanks(GetParam(), [&](const Cluster& cluster) {
    Program program = Must(CpuJob(model)
                               .Input("ids", {4}, DType::kI64)
                               .Minimize("loss", Sgd{.lr = 0.25})
                               .Parallelize({.tensor = GetParam()})
                               .Compile(cluster));
    const Results results = Must(program.Step({{"ids", Targets({4, -5, -1, 2})}}));
    EXPECT_EQ(Must(results.Number("loss")), 25 + 1 + 25 + 9);
    EXPECT_EQ(ValuesOf(Must(program.Weights()).at("table")), (std::vector<double>{0.5, 2, 1.5, 4, 0}));
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, SharedClasses, testing::Values(1, 2, 3), testing::PrintToStringParamName());

TEST(SharedVocabulary, SendsNothingThatGrowsWithIt) {
  const auto sent = [](int64_t vocabulary) {
    const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      const Value table = Split(scope.Parameter("table", {vocabulary, 64}, {}), 0);
      const Value logits = MatMul(Tanh(Gather(table, in["x"], 0)), Transpose(table, {1, 0}));
      return {{"loss", CrossEntropy(logits, in["y"])}, {"correct", CountCorrect(logits, in["y"])}};
    };
    JobBuilder job = CpuJob(model).Input("x", {128}, DType::kI64).Input("y", {128}, DType::kI64);
    return Must(job.Minimize("loss", Sgd{}).Parallelize({.tensor = 4}).Plan(4)).sent_bytes;
  };
  EXPECT_GT(sent(50257), 0);
  EXPECT_EQ(sent(200003), sent(50257));
}

}  // namespace
}  // namespace sluice::test
