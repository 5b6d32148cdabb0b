// What each kind of parallelism saves, and what it costs.
#include "job/planner/detailed_plan.h"
#include "job/record/job_spec.h"
#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

constexpr models::Gpt2Options kGpt2{.layers = 8, .heads = 4, .width = 128, .context = 64, .vocab = 200};

PlanSummary PlanOf(const Parallel& parallel, int ranks, int64_t batch = 8,
                   const models::Gpt2Options& options = kGpt2) {
  return Must(Gpt2Example(options, batch, AdamW{}).job.Parallelize(parallel).Plan(ranks));
}

double Ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

TEST(Plans, EachLevelOfShardingKeepsLess) {
  const PlanSummary whole = PlanOf({}, 1);
  const PlanSummary optimizer = PlanOf({.micro_batches = 2, .shard = Shard::kOptimizer}, 4);
  const PlanSummary gradients = PlanOf({.micro_batches = 2, .shard = Shard::kGradients}, 4);
  const PlanSummary parameters = PlanOf({.micro_batches = 2, .shard = Shard::kParameters}, 4);
  const int64_t weight_bytes = whole.variable_bytes - whole.optimizer_bytes;
  EXPECT_NEAR(Ratio(optimizer.optimizer_bytes, whole.optimizer_bytes), 0.25, 0.01);
  EXPECT_EQ(optimizer.variable_bytes - optimizer.optimizer_bytes, weight_bytes);
  EXPECT_EQ(gradients.variable_bytes, optimizer.variable_bytes);
  EXPECT_LT(gradients.arena_bytes, optimizer.arena_bytes - weight_bytes / 8);
  EXPECT_LT(Ratio(parameters.peak_bytes - parameters.arena_bytes, whole.variable_bytes), 0.3);
  EXPECT_EQ(gradients.gathered_bytes, 0);
  EXPECT_GT(parameters.gathered_bytes, 0);
  EXPECT_LT(parameters.gathered_bytes, weight_bytes / 4);
}

TEST(Plans, APipelinesActivationsDoNotGrowWithItsMicroBatches) {
  const auto arena = [](int micro_batches) {
    const int64_t batch = int64_t{2} * micro_batches;
    const int64_t inputs = 2 * 2 * batch * kGpt2.context * 8;  // Two slots of tokens and targets.
    return PlanOf({.pipeline = 4, .micro_batches = micro_batches}, 4, batch).arena_bytes - inputs;
  };
  EXPECT_LT(Ratio(arena(32), arena(8)), 1.03);
  EXPECT_GT(Ratio(arena(8), arena(1)), 2) << "the first stage holds four";
}

TEST(Plans, RecomputationKeepsAFractionOfTheActivations) {
  EXPECT_LT(Ratio(PlanOf({.recompute = true}, 1).arena_bytes, PlanOf({}, 1).arena_bytes), 0.3);
}

TEST(Plans, ActivationsFallWithTheRanksThatShareASequence) {
  const auto arena = [](int context) {
    return PlanOf({.context = context}, context, 2,
                  {.layers = 8, .heads = 8, .width = 64, .context = 4096, .vocab = 200})
        .arena_bytes;
  };
  for (const int context : {2, 4, 8})
    EXPECT_NEAR(Ratio(arena(context), arena(1)) * context, 1, 0.15) << context;
}

TEST(Plans, TheBubbleFallsWithTheChunksOnEachStage) {
  const auto idle_over_busy = [](int interleave) {
    const double bubble = PlanOf({.pipeline = 4, .micro_batches = 16, .interleave = interleave}, 4, 16,
                                 {.layers = 32, .heads = 4, .width = 512, .context = 512, .vocab = 8})
                              .bubble;
    return bubble / (1 - bubble);
  };
  // Narayanan et al. 2021, section 2.2.2, which leaves out the transfers' time.
  for (const int interleave : {1, 2, 4})
    EXPECT_NEAR(idle_over_busy(interleave), (4 - 1) / 16.0 / interleave, 0.015) << interleave;
}

TEST(Plans, ALongStepIsExtrapolatedToWhatItsWholePlanGives) {
  for (const int interleave : {1, 2}) {
    Example example = Gpt2Example(kGpt2, 256, AdamW{});
    example.job.Parallelize(
        {.pipeline = 2, .micro_batches = 128, .shard = Shard::kOptimizer, .interleave = interleave});
    const DetailedPlan quick = Must(PlanInDetail(JobSpecOf(example.job), 4, /*keep_plans=*/false));
    const PlanSummary whole = Must(PlanInDetail(JobSpecOf(example.job), 4, /*keep_plans=*/true)).summary;
    EXPECT_LT(quick.appraisal.compiled_micro_batches, 8);
    EXPECT_EQ(quick.summary.collectives, whole.collectives);
    EXPECT_NEAR(Ratio(quick.summary.kernels, whole.kernels), 1, 0.01);
    EXPECT_NEAR(Ratio(quick.summary.peak_bytes, whole.peak_bytes), 1, 0.03);
    EXPECT_NEAR(quick.summary.predicted_step_ms / whole.predicted_step_ms, 1, 0.02);
  }
}

// 96 equal layers, each made by `layer` from its scope and input.
PlanSummary DeepPlan(const std::function<Value(const Scope&, int, Value)>& layer, const Parallel& parallel,
                     int ranks, int64_t batch) {
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    Value x = in["x"];
    for (int number = 0; number < 96; ++number) x = Tanh(layer(scope, number, x));
    return {{"loss", Mean(nn::Linear(scope / 1, x, 1))}};
  });
  return Must(job.Input("x", {batch, 128}).Minimize("loss", Sgd{}).Parallelize(parallel).Plan(ranks));
}

Value Nested(const Scope& scope, int number, Value x) {
  return nn::Linear(scope / 0 / "blocks" / number, x, 128);
}

TEST(Plans, ADeepModelGathersAFewWeightsAtATime) {
  const auto scaled = [](const Scope& scope, int number, Value x) {
    const Initializer one = Initializer::Constant(1);
    return MatMul(
        x, (scope / number).Parameter("w", {128, 128}, one) * (scope / number).Parameter("g", {128}, one));
  };
  const int64_t model_bytes = int64_t{96} * 128 * 128 * 4;
  const PlanSummary once = DeepPlan(Nested, {.shard = Shard::kParameters}, 4, 24);
  EXPECT_LT(once.gathered_bytes, model_bytes / 4);
  EXPECT_LT(Ratio(DeepPlan(Nested, {.micro_batches = 6, .shard = Shard::kParameters}, 4, 24).gathered_bytes,
                  once.gathered_bytes),
            1.1);
  EXPECT_LT(DeepPlan(scaled, {.shard = Shard::kParameters}, 8, 8).arena_bytes, model_bytes * 2 / 3);
}

TEST(Plans, LayersAreFoundInsideAWrapperAndWhereWeightsRepeat) {
  EXPECT_NEAR(Ratio(DeepPlan(Nested, {.pipeline = 4}, 4, 8).variable_bytes,
                    DeepPlan(Nested, {}, 1, 8).variable_bytes),
              0.25, 0.02);
  const auto shared = [](const Scope& scope, int, Value x) { return nn::Linear(scope / "cell", x, 128); };
  EXPECT_LT(Ratio(DeepPlan(shared, {.recompute = true}, 1, 4096).arena_bytes,
                  DeepPlan(shared, {}, 1, 4096).arena_bytes),
            0.4);
}

TEST(Plans, TheSearchFindsMegatronsLayout) {
  const auto plan_with = [](int64_t layers, bool train) {
    models::Gpt2Options options = kGpt2;
    options.layers = layers;
    JobBuilder job = CpuJob([=](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"loss", CrossEntropy(models::Gpt2(scope, in["x"], options), in["x"])}};
    });
    if (train) job.Minimize("loss", Sgd{});
    return Must(job.Input("x", {4, options.context}, DType::kI64).Parallelize({.tensor = 4}).Plan(4));
  };
  for (const bool train : {false, true}) {
    const PlanSummary one = plan_with(1, train);
    const PlanSummary two = plan_with(2, train);
    // Training keeps the norms split along the sequence, so each sum has two halves.
    const auto added = [&](const char* kind) { return (CountLines(two, kind) - CountLines(one, kind)) / 2; };
    EXPECT_EQ(added(train ? "reduce_scatter" : "all_reduce"), train ? 4 : 2);
    EXPECT_EQ(added("all_gather"), train ? 4 : 0);
    const int64_t block_bytes = 12 * kGpt2.width * kGpt2.width * 4;
    EXPECT_NEAR(Ratio(two.variable_bytes - one.variable_bytes, block_bytes), 0.25, 0.01);
  }
}

}  // namespace
}  // namespace sluice::test
