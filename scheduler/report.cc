#include "scheduler/report.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/op.h"
#include "scheduler/cost_model.h"

namespace sluice {
namespace {

using plan::Instruction;

std::string Describe(const Plan& plan, const Instruction& instruction) {
  if (instruction.kind() == Instruction::ALL_REDUCE) {
    return absl::StrCat(instruction.op(), " of ", instruction.inputs_size(), " ",
                        NameOf(TypeOf(instruction.inputs(0)).dtype), " tensors, ",
                        FormatBytes(SpanBytes(plan, instruction)), "  # up to ", instruction.origin());
  }
  const auto type = [](std::string* out, const plan::Operand& operand) {
    out->append(ToString(TypeOf(operand)));
  };
  std::string text = absl::StrCat(instruction.op(), "(", absl::StrJoin(instruction.inputs(), ", ", type),
                                  ") -> (", absl::StrJoin(instruction.outputs(), ", ", type), ")");
  if (const Attrs attrs = SpecOf(instruction).attrs; attrs.Has("expr"))
    absl::StrAppend(&text, " ", ToString(attrs.expr()));
  return instruction.origin().empty() ? text : absl::StrCat(text, "  # ", instruction.origin());
}

}  // namespace

PlanCost EstimateCost(const Plan& plan, const Target& target) {
  PlanCost cost;
  std::array<double, plan::Lane_ARRAYSIZE> lane_free{};
  std::vector<double> finish;
  for (const plan::Actor& actor : plan.step().actors()) {
    double& time = lane_free[actor.lane()];
    for (const int producer : actor.producers()) time = std::max(time, finish[producer]);
    for (const Instruction& instruction : actor.instructions()) {
      if (WritesNothing(instruction)) continue;
      if (instruction.kind() == Instruction::KERNEL) {
        ++cost.kernels;
        time += KernelSeconds(*FindOp(instruction.op()), SpecOf(instruction), target.properties().rates);
      } else if (instruction.kind() == Instruction::ALL_REDUCE) {
        ++cost.collectives;
        time += ReshardSeconds(Placement::Partial(), {}, SpanBytes(plan, instruction), MeshOf(plan),
                               kDataAxis, target.properties().rates);
      }
    }
    finish.push_back(time);
    cost.seconds = std::max(cost.seconds, time);
  }
  return cost;
}

std::string ToString(const Plan& plan) {
  std::string text;
  for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) {
    if (cycle->actors().empty()) continue;
    absl::StrAppend(&text, cycle == &plan.once() ? "Once" : "Each step", ":\n");
    for (int index = 0; index < cycle->actors_size(); ++index) {
      const plan::Actor& actor = cycle->actors(index);
      absl::StrAppend(&text, "  actor ", index, ": ", actor.name(), " [lane ", NameOf(actor.lane()),
                      ", slots ", actor.slots(), actor.producers().empty() ? "" : ", after ",
                      absl::StrJoin(actor.producers(), " "), "]\n");
      for (const Instruction& instruction : actor.instructions())
        absl::StrAppend(&text, "    ", Describe(plan, instruction), "\n");
    }
  }
  return text;
}

}  // namespace sluice
