// What a plan costs, and how it reads.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "core/backend/target.h"
#include "core/plan/plan.h"

namespace sluice {

// One step of one rank. It is far smaller than the plan, and does not refer to it.
struct PlanCost {
  struct Task {
    plan::Lane lane = plan::COMPUTE;
    std::vector<int> producers;
    double seconds = 0;       // Once its peers are ready.
    double core_seconds = 0;  // What it takes from the compute lane, though it is on another.
    // The stages that it sends to and receives from.
    std::vector<int64_t> to;
    std::vector<int64_t> from;
  };

  std::vector<Task> tasks;  // One for each actor.
  int64_t actors = 0;
  int64_t kernels = 0;
  int64_t collectives = 0;
  int64_t moved_bytes = 0;  // The kernels' operands.
  double kernel_seconds = 0;
  std::array<double, kMeshAxes> link_seconds{};
  std::array<double, kMeshAxes> sent_bytes{};
};
PlanCost EstimateCost(const Plan& plan, const Rates& rates);
// An instruction's part of its task's seconds.
double SecondsOf(const Plan& plan, const plan::Instruction& instruction, const Rates& rates);

struct StepTime {
  double seconds = 0;
  double bubble = 0;  // The fraction of it in which the busiest stage waits for the others.
  std::vector<std::vector<double>> starts;  // Of each task of each stage.
};
// If no other stage made it wait.
double SecondsAlone(const PlanCost& stage);
// Plays the step through with one rank of each stage, in order. In simulation.cc.
StepTime SimulateStep(std::span<const PlanCost> stages);

// A line for each distinct product of the step that leaves tensor cores idle, with the reason.
std::vector<std::string> WithoutTensorCores(const Plan& plan, const Target& target);

// Its op, or those of a chain.
std::string NameOf(const plan::Instruction& instruction);
// One line: the op, its operands, and where it comes from.
std::string Describe(const Plan& plan, const plan::Instruction& instruction);
// The actors and their instructions, a line each. Those beyond `max_lines` of a cycle are only counted.
std::string ToString(const Plan& plan, int64_t max_lines = std::numeric_limits<int64_t>::max());

}  // namespace sluice
