// The cost model, against times that are worked out on paper.
#include <gtest/gtest.h>

#include "scheduler/cost/cost_model.h"
#include "scheduler/cost/report.h"

namespace sluice {
namespace {

using Task = PlanCost::Task;

TEST(CostModel, CollectivesSendWhatARingDoesAndWaitLongerInLargerGroups) {
  const auto seconds = [](Placement from, Placement to, int ranks, Rates::Link link) {
    return ReshardSeconds(from, to, 800, Mesh::Of(1, 1, ranks, 1), kDataAxis, {.within_host = link});
  };
  const Placement split = Placement::Split(0);
  EXPECT_DOUBLE_EQ(seconds(Placement::Partial(), {}, 4, {100, 0}), 12);
  EXPECT_DOUBLE_EQ(seconds(Placement::Partial(), split, 4, {100, 0}), 6);
  EXPECT_DOUBLE_EQ(seconds(split, {}, 4, {100, 0}), 6);
  EXPECT_DOUBLE_EQ(seconds(split, Placement::Split(1), 4, {100, 0}), 1.5);
  EXPECT_NEAR(seconds(split, {}, 2, {1e18, 1}), 1, 1e-9);
  EXPECT_NEAR(seconds(split, {}, 8, {1e18, 1}), 3, 1e-9);
}

TEST(CostModel, AGroupThatSpansHostsUsesTheLinkBetweenThem) {
  const Rates rates{.within_host = {1, 1}, .between_hosts = {1, 100}, .ranks_per_host = 8};
  const Mesh mesh = Mesh::Of(16, 2, 2, 4);
  EXPECT_EQ(SendSeconds(0, mesh, kTensorAxis, rates), 1);
  EXPECT_EQ(SendSeconds(0, mesh, kDataAxis, rates), 1);
  EXPECT_EQ(SendSeconds(0, mesh, kStageAxis, rates), 100);
  EXPECT_EQ(SendSeconds(0, Mesh::Of(16, 1, 2, 3), kTensorAxis, rates), 1);
  EXPECT_EQ(SendSeconds(0, Mesh::Of(1, 1, 4, 3), kTensorAxis, rates), 100) << "ranks 6, 7 and 8 are a group";
}

TEST(Simulation, ACollectiveHidesBehindKernelsUnlessItTakesTheirCores) {
  PlanCost cost{.tasks = {{plan::COMPUTE, {}, 2},
                          {plan::COLLECTIVES, {0}, 3},
                          {plan::COMPUTE, {}, 4},
                          {plan::COMPUTE, {1}, 1}}};
  EXPECT_EQ(SimulateStep({&cost, 1}).seconds, 7);
  cost.tasks[1].core_seconds = 3;
  EXPECT_EQ(SimulateStep({&cost, 1}).seconds, 10);
  EXPECT_EQ(SimulateStep({&cost, 1}).bubble, 0);
}

// Each micro-batch takes one second on each stage, and no time between them.
std::vector<PlanCost> Pipeline(int stages, int micro_batches) {
  std::vector<PlanCost> costs(stages);
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<Task>& tasks = costs[stage].tasks;
    const auto add = [&](Task task) {
      if (!tasks.empty()) task.producers = {static_cast<int>(tasks.size()) - 1};
      tasks.push_back(std::move(task));
    };
    for (int i = 0; i < micro_batches; ++i) {
      if (stage > 0) add({.lane = plan::COLLECTIVES, .from = {stage - 1}});
      add({.seconds = 1});
      if (stage + 1 < stages) add({.lane = plan::COLLECTIVES, .to = {stage + 1}});
    }
  }
  return costs;
}

TEST(Simulation, APipelineTakesTimeToFill) {
  const StepTime time = SimulateStep(Pipeline(4, 9));
  EXPECT_DOUBLE_EQ(time.seconds, 9 + 3);
  EXPECT_DOUBLE_EQ(time.bubble, 3.0 / 12);
  EXPECT_EQ(time.starts.at(3).at(1), 3) << "the last stage's first micro-batch";
  EXPECT_EQ(time.starts.at(3).back(), 11);
}

}  // namespace
}  // namespace sluice
