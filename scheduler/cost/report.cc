#include "scheduler/cost/report.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/graph/op.h"
#include "core/ops/chain.h"
#include "core/ops/collectives.h"
#include "scheduler/cost/cost_model.h"

namespace sluice {
namespace {

using plan::Instruction;

double BytesOf(const std::vector<TensorType>& types) {
  double bytes = 0;
  for (const TensorType& type : types) bytes += static_cast<double>(type.bytes());
  return bytes;
}

size_t AxisOf(const KernelSpec& collective) { return collective.attrs.As<ops::RankGroup>().mesh_axis; }

struct Traffic {
  double seconds = 0;
  double sent_bytes = 0;
};

Traffic TrafficOf(Instruction::Kind kind, const KernelSpec& spec, const Mesh& mesh, const Rates& rates) {
  const size_t axis = AxisOf(spec);
  const double in = BytesOf(spec.inputs);
  const double out = BytesOf(spec.outputs);
  if (kind == Instruction::EXCHANGE) return {SendSeconds(std::max(in, out), mesh, axis, rates), in};
  const Placement from = kind == Instruction::ALL_GATHER ? Placement::Split(0) : Placement::Partial();
  const Placement to = kind == Instruction::REDUCE_SCATTER ? Placement::Split(0) : Placement::Broadcast();
  const double whole = std::max(in, out);
  const double passes = kind == Instruction::ALL_REDUCE ? 2 : 1;
  return {ReshardSeconds(from, to, whole, mesh, axis, rates),
          passes * whole * (mesh.size(axis) - 1) / mesh.size(axis)};
}

void AddCollective(const Plan& plan, const Instruction& instruction, const Rates& rates, PlanCost& cost) {
  const KernelSpec spec = SpecOf(instruction);
  const Mesh mesh = MeshOf(plan);
  const size_t axis = AxisOf(spec);
  const Traffic traffic = TrafficOf(instruction.kind(), spec, mesh, rates);
  ++cost.collectives;
  cost.link_seconds[axis] += traffic.seconds;
  cost.sent_bytes[axis] += traffic.sent_bytes;
  PlanCost::Task& task = cost.tasks.back();
  task.seconds += traffic.seconds;
  if (rates.links_use_cores) task.core_seconds += traffic.seconds;
  if (axis != kStageAxis) return;
  // Stages only exchange.
  task.to = spec.attrs.As<ops::ExchangeAttrs>().to;
  task.from = spec.attrs.As<ops::ExchangeAttrs>().from;
}

std::string DescribeCollective(const Plan& plan, const Instruction& instruction) {
  const KernelSpec spec = SpecOf(instruction);
  std::string text = absl::StrCat(spec.op->name, " over ", MeshOf(plan).axes()[AxisOf(spec)].name);
  const auto add = [&](std::string_view words, const std::vector<TensorType>& types) {
    if (types.empty()) return;
    absl::StrAppend(&text, words,
                    types.size() == 1 ? ToString(types[0])
                                      : absl::StrCat(types.size(), " ", NameOf(types[0].dtype), " tensors"),
                    ", ", FormatBytes(static_cast<int64_t>(BytesOf(types))));
  };
  if (instruction.kind() != Instruction::EXCHANGE) {
    add(" of ", instruction.kind() == Instruction::ALL_GATHER ? spec.outputs : spec.inputs);
    return text;
  }
  add(absl::StrCat("; to ", absl::StrJoin(spec.attrs.As<ops::ExchangeAttrs>().to, " "), ": "), spec.inputs);
  add(absl::StrCat("; from ", absl::StrJoin(spec.attrs.As<ops::ExchangeAttrs>().from, " "), ": "),
      spec.outputs);
  return text;
}

std::string DescribeKernel(const Instruction& instruction) {
  const auto type = [](std::string* out, const plan::Operand& operand) {
    out->append(ToString(TypeOf(operand)));
  };
  std::string text = absl::StrCat(NameOf(instruction), "(", absl::StrJoin(instruction.inputs(), ", ", type),
                                  ") -> (", absl::StrJoin(instruction.outputs(), ", ", type), ")");
  if (const Attrs attrs = SpecOf(instruction).attrs; attrs.Has<Expr>())
    absl::StrAppend(&text, " ", ToString(attrs.As<Expr>()));
  return text;
}

}  // namespace

std::string NameOf(const Instruction& instruction) {
  return instruction.kind() == Instruction::KERNEL ? ops::KernelName(SpecOf(instruction)) : instruction.op();
}

std::string Describe(const Plan& plan, const Instruction& instruction) {
  std::string text =
      IsCollective(instruction) ? DescribeCollective(plan, instruction) : DescribeKernel(instruction);
  if (!instruction.origin().empty()) absl::StrAppend(&text, "  # ", instruction.origin());
  return text;
}

double SecondsOf(const Plan& plan, const Instruction& instruction, const Rates& rates) {
  if (IsCollective(instruction))
    return TrafficOf(instruction.kind(), SpecOf(instruction), MeshOf(plan), rates).seconds;
  if (instruction.kind() != Instruction::KERNEL || WritesNothing(instruction)) return 0;
  return KernelSeconds(SpecOf(instruction), rates);
}

PlanCost EstimateCost(const Plan& plan, const Rates& rates) {
  PlanCost cost{.actors = plan.step().actors_size()};
  for (const plan::Actor& actor : plan.step().actors()) {
    cost.tasks.push_back({actor.lane(), {actor.producers().begin(), actor.producers().end()}});
    for (const Instruction& instruction : actor.instructions()) {
      if (IsCollective(instruction)) AddCollective(plan, instruction, rates, cost);
      if (instruction.kind() != Instruction::KERNEL || WritesNothing(instruction)) continue;
      const double seconds = SecondsOf(plan, instruction, rates);
      ++cost.kernels;
      cost.moved_bytes += MovedBytes(SpecOf(instruction));
      cost.kernel_seconds += seconds;
      cost.tasks.back().seconds += seconds;
    }
  }
  return cost;
}

std::vector<std::string> WithoutTensorCores(const Plan& plan, const Target& target) {
  std::vector<std::string> lines;
  std::set<std::string> seen;
  for (const plan::Actor& actor : plan.step().actors()) {
    for (const Instruction& instruction : actor.instructions()) {
      if (instruction.kind() != Instruction::KERNEL || WritesNothing(instruction) ||
          FindOp(instruction.op())->flops == nullptr)
        continue;
      const KernelSpec spec = SpecOf(instruction);
      const std::string_view why = target.WithoutTensorCores(spec);
      if (!why.empty() && seen.insert(ToString(spec)).second)
        lines.push_back(absl::StrCat(instruction.op(), " of ", instruction.origin(), ": ", why));
    }
  }
  return lines;
}

std::string ToString(const Plan& plan, int64_t max_lines) {
  std::string text;
  for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) {
    if (cycle->actors().empty()) continue;
    // Each cycle gets the same room, so that a long first one does not hide the step.
    int64_t lines = 0;
    absl::StrAppend(&text, cycle == &plan.once() ? "Once" : "Each step", ":\n");
    for (int index = 0; index < cycle->actors_size(); ++index) {
      const plan::Actor& actor = cycle->actors(index);
      if (lines++ < max_lines) {
        absl::StrAppend(&text, "  actor ", index, ": ", actor.name(), " [lane ", NameOf(actor.lane()),
                        ", slots ", actor.slots(), actor.producers().empty() ? "" : ", after ",
                        absl::StrJoin(actor.producers(), " "), "]\n");
      }
      for (const Instruction& instruction : actor.instructions()) {
        if (lines++ < max_lines) absl::StrAppend(&text, "    ", Describe(plan, instruction), "\n");
      }
    }
    if (lines > max_lines)
      absl::StrAppend(&text, "  ... and ", lines - max_lines, " more lines, which --dump-passes writes\n");
  }
  return text;
}

}  // namespace sluice
