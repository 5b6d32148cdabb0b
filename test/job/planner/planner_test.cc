// Layouts, `auto` and saved rates, through the public API.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "job/planner/calibration.h"
#include "job/ranks/backend.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr char kFastLinks[] = "within_host_bytes_per_second: 1e12\nwithin_host_seconds: 0\n";
constexpr char kSlowLinks[] = "within_host_bytes_per_second: 1e6\nwithin_host_seconds: 1e-4\n";

JobBuilder Mlp(int layers, const Shape& input, bool batch_norm = false) {
  const Model model = [=](const Scope& scope, const Inputs& in) -> Outputs {
    Value x = in["x"];
    for (int layer = 0; layer < layers; ++layer) {
      x = nn::Linear(scope / layer, x, input.back(), {.bias = false});
      if (batch_norm) x = nn::BatchNorm(scope / layer / "norm", x);
      x = Tanh(x);
    }
    return {{"loss", Mean(x)}};
  };
  return CpuJob(model).Input("x", input).Minimize("loss", Sgd{.momentum = 0.9});
}

class Planner : public testing::Test {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "rates-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    setenv("SLUICE_CACHE", folder_.c_str(), /*replace=*/1);
    const JobSpec spec{.device = DeviceKind::kCpu, .threads = 1};
    key_ = DeviceKey(spec, **TargetFor(spec, 1), 1);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void WriteRates(const std::string& text) const {
    std::filesystem::create_directory(folder_ + "/rates");
    std::ofstream(folder_ + "/rates/" + key_ + ".txt") << text;
  }

  std::string folder_;
  std::string key_;
};

TEST_F(Planner, AnImpossibleLayoutIsRefusedWithTheNearestThatWorks) {
  const auto refusal = [](const Parallel& keys, int ranks) {
    return Mlp(3, {12, 16}).Parallelize(keys).Plan(ranks).status();
  };
  EXPECT_TRUE(
      Refused(refusal({.tensor = 3}, 8), {"tensor-parallel ranks is 3", "must divide the number of ranks",
                                          "works is {tensor: 4, pipeline: 1, micro_batches: 1,"}));
  EXPECT_TRUE(Refused(refusal({.tensor = 2, .pipeline = 3}, 4),
                      {"pipeline stages is 3", "(2 x 3)", "{tensor: 2, pipeline: 2,"}));
  EXPECT_TRUE(Refused(refusal({.pipeline = 6}, 6),
                      {"6 pipeline stages", "the model has 3", "{tensor: 1, pipeline: 3,"}));
  EXPECT_TRUE(Refused(refusal({.micro_batches = 7, .recompute = true}, 1),
                      {"micro-batches is 7", "divide the batch, which is 12",
                       "micro_batches: 6, shard: none, recompute: true"}));
  EXPECT_TRUE(Refused(
      Mlp(4, {12, 16}).Parallelize({.pipeline = 2, .micro_batches = 5, .interleave = 2}).Plan(2).status(),
      {"micro-batches is 5", "interleave: 2}"}));
  const Model weightless = [](const Scope&, const Inputs& in) -> Outputs { return {{"y", Tanh(in["x"])}}; };
  EXPECT_TRUE(Refused(CpuJob(weightless).Input("x", {4}).Parallelize({.tensor = 4}).Plan(4).status(),
                      {"weight", "works is {tensor: 1,"}));
  EXPECT_TRUE(Refused(refusal({.tensor = 0}, 2), {"at least 1", "{tensor: 1,"}));
  EXPECT_TRUE(Refused(refusal({.pipeline = -1, .automatic = true}, 2), {"at least 1", "pipeline: 1,"}));
  EXPECT_TRUE(Refused(refusal({.micro_batches = 0}, 2), {"micro-batches is 0", "micro_batches: 1,"}));
  EXPECT_TRUE(Refused(refusal({.tensor = 1 << 16, .pipeline = 1 << 16}, 2), {"must divide"}));
}

std::vector<PlanSummary> PlanEveryLayout(const JobBuilder& job, int ranks, int batch) {
  std::vector<PlanSummary> plans;
  for (int together = 1; together <= ranks; together *= 2) {
    for (int tensor = 1; tensor <= together; tensor *= 2) {
      for (int micro_batches = 1; micro_batches <= batch; micro_batches *= 2) {
        for (int variant = 0; variant < 8; ++variant) {
          const Parallel keys{tensor, together / tensor, micro_batches, static_cast<Shard>(variant / 2),
                              variant % 2 == 1};
          const absl::StatusOr<PlanSummary> plan = JobBuilder(job).Parallelize(keys).Plan(ranks);
          EXPECT_TRUE(plan.ok() || absl::IsInvalidArgument(plan.status())) << plan.status();
          if (plan.ok()) plans.push_back(*plan);
        }
      }
    }
  }
  return plans;
}

TEST_F(Planner, AutoFindsWhatAnExhaustiveSearchFinds) {
  constexpr int kRanks = 4;
  constexpr int kBatch = 4;
  std::vector<Parallel> winners;
  for (const char* links : {kFastLinks, kSlowLinks}) {
    WriteRates(links);
    const JobBuilder job = Mlp(2, {kBatch, 64, 64});
    std::vector<PlanSummary> plans = PlanEveryLayout(job, kRanks, kBatch);
    ASSERT_GT(plans.size(), 100);
    // Each limit is just too low for the winner before.
    for (int64_t limit = int64_t{1} << 40; !plans.empty();) {
      const PlanSummary best = std::ranges::min(plans, {}, &PlanSummary::predicted_step_ms);
      const PlanSummary chosen =
          Must(JobBuilder(job).Parallelize({.automatic = true}).MemoryLimit(limit).Plan(kRanks));
      EXPECT_NEAR(chosen.predicted_step_ms, best.predicted_step_ms, 1e-6)
          << chosen.explanation << best.explanation;
      ASSERT_LE(chosen.peak_bytes, limit);
      EXPECT_THAT(chosen.explanation, HasSubstr("runners-up"));
      if (std::ranges::count(winners, chosen.parallel) == 0) winners.push_back(chosen.parallel);
      limit = chosen.peak_bytes - 1;
      std::erase_if(plans, [&](const PlanSummary& plan) { return plan.peak_bytes > limit; });
      if (!plans.empty()) continue;
      EXPECT_TRUE(
          Refused(JobBuilder(job).Parallelize({.automatic = true}).MemoryLimit(limit).Plan(kRanks).status(),
                  {"no layout fits", "1 B too large", "each rank " + std::to_string(limit + 1) + " bytes"}));
    }
  }
  EXPECT_GE(winners.size(), 3) << "the links and the limits should matter";
}

TEST_F(Planner, AutoKeepsTheKeysThatAreSetAndPrefersTheSimpler) {
  EXPECT_EQ(Must(Mlp(2, {4, 16}).Parallelize({.automatic = true}).Plan(1)).parallel,
            (Parallel{1, 1, 1, Shard::kNone, false, false, GradientTraffic::kF32, 1, 1, 1}));
  const Parallel chosen =
      Must(Mlp(2, {4, 16})
               .Parallelize({.tensor = 1, .micro_batches = 2, .recompute = true, .automatic = true})
               .Plan(2))
          .parallel;
  EXPECT_EQ(chosen.tensor, 1);
  EXPECT_EQ(chosen.micro_batches, 2);
  EXPECT_EQ(chosen.recompute, true);
}

TEST_F(Planner, ALargeSearchStillEndsWithALayoutThatFits) {
  const JobBuilder job = Mlp(8, {4096, 8192}).Device(DeviceKind::kCuda);
  const PlanSummary plain = Must(job.Plan(256));
  const PlanSummary chosen =
      Must(JobBuilder(job).Parallelize({.automatic = true}).MemoryLimit(plain.peak_bytes / 10).Plan(256));
  EXPECT_LE(chosen.peak_bytes, plain.peak_bytes / 10);
  EXPECT_LT(chosen.predicted_step_ms, plain.predicted_step_ms);
  EXPECT_THAT(chosen.explanation, HasSubstr("likeliest"));
}

TEST_F(Planner, ALayoutThatIsTooLargeIsToldOfOneThatFits) {
  JobBuilder job = Mlp(2, {2, 128});
  job.MemoryLimit(Must(job.Plan(2)).peak_bytes - 1024);
  const std::vector<std::string> words = {"the memory limit is", "1.0 KiB too large", "would fit"};
  EXPECT_TRUE(Refused(job.Plan(2).status(), words));
  OnRanks(2, [&](const Cluster& cluster) { EXPECT_TRUE(Refused(job.Compile(cluster).status(), words)); });
}

TEST_F(Planner, RanksRunWhatAutoChoseAndGetOneRanksLoss) {
  WriteRates(kSlowLinks);
  const Tensors batch = {{"x", Noise("x", {4, 64})}};
  const auto second_loss = [&](Program& program) {
    Must(program.Step(batch));
    return Must(Must(program.Step(batch)).Number("loss"));
  };
  Program alone = Must(Mlp(2, {4, 64}).Compile());
  const double expected = second_loss(alone);
  const JobBuilder job = Mlp(2, {4, 64}).Parallelize({.automatic = true});
  const PlanSummary plan = Must(job.Plan(2));
  EXPECT_EQ(*plan.parallel.tensor * *plan.parallel.pipeline, 2)
      << "weights cost more to send than activations";
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(job.Compile(cluster));
    const std::string choice = program.notices().back();
    EXPECT_THAT(plan.explanation, HasSubstr(choice.substr(0, choice.find('}'))));
    EXPECT_NEAR(second_loss(program), expected, 1e-6);
  });
}

TEST_F(Planner, RanksThatAskForDifferentLayoutsAreRefused) {
  OnRanks(2, [](const Cluster& cluster) {
    EXPECT_TRUE(
        Refused(Mlp(2, {4, 8}).Parallelize({.micro_batches = 1 + cluster.rank()}).Compile(cluster).status(),
                {"rank 0 has the parallel keys {micro_batches: 1}", "rank 1 has {micro_batches: 2}"}));
  });
}

TEST_F(Planner, AutoSaysWhenItChangesBatchNormsGroups) {
  const auto explanation = [](bool batch_norm) {
    return Must(Mlp(2, {8, 256}, batch_norm).Parallelize({.automatic = true}).Plan(2)).explanation;
  };
  WriteRates(kSlowLinks);
  EXPECT_THAT(explanation(true),
              HasSubstr("1 group of 8 samples, where plain data parallelism has 2 groups of up to 4"));
  EXPECT_THAT(explanation(false), Not(HasSubstr("batch norm")));
  const Parallel plain{.tensor = 1, .pipeline = 1, .automatic = true};
  EXPECT_THAT(Must(Mlp(2, {8, 256}, true).Parallelize(plain).Plan(2)).explanation,
              Not(HasSubstr("batch norm")));
}

TEST_F(Planner, AKeyThatDoesNothingGetsANotice) {
  const JobBuilder job = Mlp(2, {4, 8}).Parallelize({.shard = Shard::kParameters});
  EXPECT_THAT(Must(job.Compile()).notices(), testing::ElementsAre(HasSubstr("only one data-parallel rank")));
  EXPECT_THAT(Must(job.Plan(2)).explanation, Not(HasSubstr("does nothing")));
}

TEST_F(Planner, TrafficAndTheBubbleFollowTheLayout) {
  WriteRates(kFastLinks);
  constexpr int64_t kWeightBytes = 4 * 256 * 256 * 4;
  const JobBuilder job = Mlp(4, {512, 256});
  const auto plan = [&](const Parallel& keys) { return Must(JobBuilder(job).Parallelize(keys).Plan(4)); };
  EXPECT_NEAR(plan({}).sent_bytes, 2 * kWeightBytes * 0.75, 64);
  EXPECT_EQ(plan({}).bubble, 0);
  EXPECT_NEAR(plan({.pipeline = 4}).bubble, 3.0 / 4, 0.05);
  EXPECT_NEAR(plan({.pipeline = 4, .micro_batches = 8}).bubble, 3.0 / 11, 0.05);
  EXPECT_THAT(plan({.pipeline = 2}).explanation, HasSubstr("stage 1     2"));
  const std::string listing = plan({.micro_batches = 128}).listing;
  EXPECT_THAT(listing, HasSubstr("more lines"));
  EXPECT_LT(std::ranges::count(listing, '\n'), 1100);
}

TEST_F(Planner, SavedRatesAreUsedAndADamagedFileIsNamed) {
  const JobBuilder job = Mlp(2, {256, 256});
  const double built_in = Must(job.Plan()).predicted_step_ms;
  const std::string path = Must(SaveRates(key_, "a slow machine", {.flops_per_second = 1e6}, {}));
  const PlanSummary slow = Must(job.Plan());
  EXPECT_NEAR(slow.predicted_step_ms, 5 * 2.0 * 256 * 256 * 256 / 1e3, 10) << "five products";
  EXPECT_THAT(slow.explanation, HasSubstr("calibrated rates in " + path));
  EXPECT_EQ(Must(JobBuilder(job).Threads(3).Plan()).explanation.find(path), std::string::npos);

  for (const char* damage : {"", "flops", "flops_per_second: 0", "flops_per_second: nan",
                             "ranks_per_host: 1.5", "bytes_per_second: 1\n\xff\xfe"}) {
    WriteRates(damage);
    const PlanSummary plan = Must(job.Plan());
    EXPECT_EQ(plan.predicted_step_ms, built_in) << damage;
    EXPECT_THAT(plan.explanation, HasSubstr("warning: " + path)) << damage;
  }
}

}  // namespace
}  // namespace sluice::test
