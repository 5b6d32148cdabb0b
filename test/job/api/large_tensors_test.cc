// The passes that wait for large tensors change no result.
#include <gmock/gmock.h>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using testing::HasSubstr;

Tensors AfterSteps(const JobBuilder& job, const Tensors& inputs, const Cluster& cluster = {}) {
  Program program = Must(job.Compile(cluster));
  Must(program.Step(inputs));
  const Results results = Must(program.Step(inputs));
  Tensors all = Must(program.Weights());
  all["norm"] = Must(results.Get("grad_norm"));
  all["evaluated"] = Must(Must(program.Evaluate(inputs)).Get("loss"));
  return all;
}

Outputs Blocks(const Scope& scope, const Inputs& in) {
  Value x = in["x"];
  for (int block = 0; block < 2; ++block) {
    const Scope here = scope / block;
    Value wide = Silu(nn::BatchNorm(here / "norm", nn::Conv2d(here / "expand", x, 24, 1, {.bias = false})));
    wide = Silu(nn::Conv2d(here / "depthwise", wide, 24, 3, {.padding = 1, .groups = 24}));
    wide = wide * Sigmoid(nn::Conv2d(here / "gate", Mean(wide, {2, 3}, true), 24, 1));
    x = Tanh(x + nn::Conv2d(here / "project", wide, x.dim(1), 1));
  }
  const Value rows =
      nn::LayerNorm(scope / "final", nn::Linear(scope / "mix", Transpose(x, {0, 2, 3, 1}), 20));
  return {{"loss", CrossEntropy(nn::Linear(scope / "head", Mean(rows * rows, {1, 2}), 10), in["y"])}};
}

TEST(Chains, TrainAsSeparateKernelsDo) {
  const Tensors inputs{{"x", Noise("x", {6, 16, 23, 25})}, {"y", Labels("y", 6)}};
  JobBuilder job = CpuJob(Blocks)
                       .Input("x", inputs.at("x").shape())
                       .Input("y", {6}, DType::kI64)
                       .Minimize("loss", Sgd{.lr = 0.1})
                       .SyncBatchNorm()
                       .ReportGradientNorm();
  const std::string listing = Must(job.Plan()).listing;
  for (const char* chain : {"conv+batch_moments", "batch_norm+elementwise", "conv+elementwise+reduce_sum",
                            "elementwise+batch_norm_grad_sums", "matmul+row_norm"})
    EXPECT_THAT(listing, HasSubstr(chain));
  const Tensors apart = AfterSteps(JobBuilder(job).DisablePass("chains"), inputs);
  EXPECT_TRUE(Near(AfterSteps(job, inputs), apart, 1e-5));
  for (const Parallel& parallel : {Parallel(), Parallel{.micro_batches = 2, .recompute = true}}) {
    OnRanks(2, [&](const Cluster& cluster) {
      const JobBuilder spread = JobBuilder(job).Parallelize(parallel);
      EXPECT_TRUE(Near(AfterSteps(spread, inputs, cluster),
                       AfterSteps(JobBuilder(spread).DisablePass("chains"), inputs, cluster), 1e-5));
    });
  }
}

constexpr int64_t kRows = 5000;

JobBuilder Lookups(const Optimizer& optimizer) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value rows =
        Gather(scope.Parameter("table", {kRows, 8}, Initializer::Uniform(-1, 1)), in["ids"], 0);
    // Small enough for f16 at the first loss scale.
    return {{"loss", Sum(Tanh(nn::Linear(scope / "head", rows, 1))) * 0.05}};
  };
  return CpuJob(model).Input("ids", {3, 2}, DType::kI64).Minimize("loss", optimizer).ReportGradientNorm();
}

bool HasDenseGradient(const JobBuilder& job) {
  return Must(job.Plan()).listing.find("last_equal") == std::string::npos;
}

TEST(SparseUpdates, GiveTheDenseOnes) {
  const Tensors inputs{{"ids", Tensor::Of({3, 2}, std::vector<int64_t>{7, kRows - 1, 7, -1, 0, 7})}};
  for (const JobBuilder& job : {Lookups(Sgd{.lr = 0.1}), Lookups(Sgd{.lr = 0.1}).ClipGradients(0.02),
                                Lookups(Sgd{.lr = 0.1}).MixedPrecision(Precision::kF16)}) {
    EXPECT_FALSE(HasDenseGradient(job));
    const Tensors dense = AfterSteps(JobBuilder(job).DisablePass("sparse_updates"), inputs);
    EXPECT_TRUE(Near(AfterSteps(job, inputs), dense, 1e-6));
    OnRanks(2, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(AfterSteps(job, inputs, cluster),
                       AfterSteps(JobBuilder(job).DisablePass("sparse_updates"), inputs, cluster), 1e-6));
    });
  }
}

TEST(SparseUpdates, LeaveRulesThatMoveEveryRow) {
  EXPECT_TRUE(HasDenseGradient(Lookups(Sgd{.lr = 0.1, .momentum = 0.9})));
  EXPECT_TRUE(HasDenseGradient(Lookups(Sgd{.lr = 0.1, .weight_decay = 0.1})));
  EXPECT_TRUE(HasDenseGradient(Lookups(Sgd{.lr = 0.1}).Average(0.9)));
}

}  // namespace
}  // namespace sluice::test
