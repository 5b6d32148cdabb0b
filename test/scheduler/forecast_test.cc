#include "scheduler/cost/forecast.h"

#include "scheduler/cost/report.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using Levels = std::vector<std::pair<double, int64_t>>;

// Each kernel takes one second.
constexpr Rates kRates{.flops_per_second = 1e300, .bytes_per_second = 1e300, .kernel_seconds = 1};

Forecast ForecastAlone(const Plan& plan) {
  const PlanCost cost = EstimateCost(plan, kRates);
  return ForecastStep(plan, kRates, SimulateStep({&cost, 1}).starts[0]);
}

using StepForecast = SmallGraph;

TEST_F(StepForecast, ABufferCountsFromItsWriterToItsLastReaderAndOnceIfOverwritten) {
  Plan plan;
  const auto buffer = [&](int64_t offset, int64_t bytes, int copies = 1) {
    plan::Buffer& added = *plan.add_buffers();
    added.set_offset(offset);
    added.set_bytes(bytes);
    added.set_copies(copies);
    return plan.buffers_size() - 1;
  };
  plan::Actor& actor = *plan.mutable_step()->add_actors();
  actor.set_lane(plan::COMPUTE);
  const auto copy = [&](int from, int to) {
    plan::Instruction& kernel = *actor.add_instructions();
    kernel.set_op(ops::kConcat.name);
    *kernel.add_inputs() = MakeOperand(from, {DType::kF32, {1}});
    *kernel.add_outputs() = MakeOperand(to, {DType::kF32, {1}});
    return to;
  };
  const int input = buffer(0, 1, /*copies=*/2);
  const int first = copy(input, buffer(1000, 100));
  const int in_place = copy(first, buffer(1000, 100));
  const int second = copy(in_place, buffer(2000, 30));
  copy(second, buffer(1000, 4));

  Levels levels;
  const Forecast forecast = ForecastAlone(plan);
  for (const auto& [time, bytes] : forecast.arena) levels.insert(levels.end(), {time, bytes});
  EXPECT_EQ(levels, (Levels{{0, 102}, {1, 102}, {2, 132}, {3, 36}, {4, 2}}));
}

TEST_F(StepForecast, ARealStepFillsMostOfItsArenaAndNeverMore) {
  TrainChain(4, 256);
  const Plan plan = Compile(2);
  const Forecast forecast = ForecastAlone(plan);
  const int64_t peak = std::ranges::max(forecast.arena, {}, &Forecast::Level::bytes).bytes;
  EXPECT_LE(peak, plan.arena_bytes());
  EXPECT_GT(peak, plan.arena_bytes() / 2);
  const PlanCost cost = EstimateCost(plan, kRates);
  EXPECT_EQ(std::ranges::max(forecast.runs, {}, &Forecast::Run::end).end, SimulateStep({&cost, 1}).seconds);
}

}  // namespace
}  // namespace sluice::test
