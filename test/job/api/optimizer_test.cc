// Rules and groups, against the same formulas in plain arithmetic.
#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using Numbers = std::vector<double>;

const Tensor kStart = Noise("w", {6, 4});
const Tensor kSlopes = Noise("x", {6, 6, 4});

// The gradient of "w" and of "v" is the sum of the samples.
Outputs Slopes(const Scope& scope, const Inputs& in) {
  const auto weight = [&](const char* name) {
    return scope.Parameter(name, {6, 4}, Initializer::Values(kStart));
  };
  return {{"loss", Sum(in["x"] * (weight("w") + weight("v")))}};
}

JobBuilder SlopesJob() { return CpuJob(Slopes).Input("x", kSlopes.shape()); }

Numbers Gradient() {
  Numbers sum(kStart.size());
  for (int64_t i = 0; i < kSlopes.size(); ++i) sum[i % kStart.size()] += kSlopes.At(i);
  return sum;
}

Tensors AfterTwoSteps(const JobBuilder& job, const Cluster& cluster = {}) {
  Program program = Must(job.Compile(cluster));
  for (int step = 0; step < 2; ++step) Must(program.Step({{"x", kSlopes}}));
  return Must(program.Weights());
}

// The first weights, less so many times the gradient.
Tensor Descended(double length) {
  Numbers values = Gradient();
  for (int64_t i = 0; i < kStart.size(); ++i) values[i] = kStart.At(i) - length * values[i];
  return Tensor::Of({6, 4}, values).Cast(DType::kF32);
}

// Steps of the length `lr`, along the sum of the gradients so far.
struct UnitSteps {
  double lr = 0;

  Value NextWeight(const Update& update) const {
    const Value sum = update.Assign("sum", update.State("sum") + update.gradient);
    return update.weight - update.lr * sum / Sqrt(Sum(sum * sum));
  }
};

TEST(Optimizers, ANormInARuleIsOfTheWholeWeightOnAnyLayout) {
  double squares = 0;
  for (const double value : Gradient()) squares += value * value;
  const Tensor expected = Descended(2 * 0.5 / std::sqrt(squares));
  for (const Shard shard : {Shard::kNone, Shard::kOptimizer, Shard::kParameters}) {
    OnRanks(3, [&](const Cluster& cluster) {
      const JobBuilder job = SlopesJob().Minimize("loss", UnitSteps{0.5}).Parallelize({.shard = shard});
      EXPECT_TRUE(Near(AfterTwoSteps(job, cluster), {{"v", expected}, {"w", expected}}, 1e-5));
    });
  }
}

TEST(Optimizers, TheFirstGroupThatMatchesGivesTheRuleAndTheSchedule) {
  const JobBuilder job =
      SlopesJob().Minimize("loss", Sgd{.lr = 0.1}, StepSchedule{.step_size = 1, .gamma = 0.5});
  EXPECT_TRUE(Near(AfterTwoSteps(JobBuilder(job).Group({"v"}, Sgd{.lr = 1})),
                   {{"v", Descended(1.5)}, {"w", Descended(0.15)}}, 1e-5));
  EXPECT_TRUE(Near(AfterTwoSteps(JobBuilder(job)
                                     .Group({"v"}, Sgd{.lr = 1, .momentum = 0.5}, ConstantSchedule{})
                                     .Group({"*"}, Sgd{.lr = 0})),
                   {{"v", Descended(2.5)}, {"w", kStart}}, 1e-5));
}

TEST(Optimizers, WsdRisesStaysAndFalls) {
  const WsdSchedule wsd{.total_steps = 8, .decay_steps = 4, .warmup_steps = 2, .min_lr = 0.2};
  Program program = Must(SlopesJob().Minimize("loss", Sgd{.lr = 1}, wsd).Compile());
  for (const double rate : {0.5, 1.0, 1.0, 1.0, 1.0, 0.8, 0.6, 0.4, 0.2, 0.2})
    EXPECT_NEAR(Must(Must(program.Step({{"x", kSlopes}})).Number("lr")), rate, 1e-6);
  EXPECT_TRUE(Refused(SlopesJob().Minimize("loss", Sgd{}, WsdSchedule{5, 4, 2}).Compile().status(),
                      {"total_steps is 5", "2 steps of warm-up and 4 of decay"}));
}

struct Shrinking {
  double lr = 0;

  static Value NextWeight(const Update& update) { return Sum(update.weight); }
};

TEST(Optimizers, SayWhatIsWrong) {
  const auto status = [](const Optimizer& optimizer) {
    return SlopesJob().Minimize("loss", optimizer).Compile().status();
  };
  EXPECT_TRUE(Refused(status(Shrinking{}), {"next weight is f32[], but must be f32[6,4]"}));
  EXPECT_TRUE(Refused(status(AdamW{.beta2 = 1}), {"beta2 is 1, but must be at least 0 and below 1"}));
  EXPECT_TRUE(Refused(status(Sgd{.nesterov = true}), {"nesterov needs a momentum"}));
  EXPECT_TRUE(Refused(SlopesJob().Minimize("loss", Sgd{}).Group({"w", "u"}, Sgd{}).Compile().status(),
                      {"\"u\" matches no parameter"}));
  EXPECT_TRUE(Refused(SlopesJob().Group({"w"}, Sgd{}).Compile().status(), {"no loss"}));
}

}  // namespace
}  // namespace sluice::test
