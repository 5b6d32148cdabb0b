// Not built: only enough for the others to work.
#include "job/planner/planner.h"

#include "core/status.h"
#include "job/backend.h"
#include "job/job_compiler.h"
#include "scheduler/report.h"

namespace sluice {
namespace {
Strategy Given(const Parallel& p, int ranks) {
  return {ranks / p.tensor.value_or(1) / p.pipeline.value_or(1),
          p.tensor.value_or(1),
          p.pipeline.value_or(1),
          p.micro_batches.value_or(1),
          p.shard.value_or(Shard::kNone),
          p.recompute.value_or(false)};
}
}  // namespace

absl::StatusOr<Decision> Decide(const JobSpec& spec, const Target& target, const Cluster& cluster, int64_t) {
  return Decision{Given(spec.parallel, cluster.size()), target.properties().rates};
}

absl::StatusOr<PlanSummary> SummarizePlan(const JobSpec& spec, int ranks) {
  constexpr int kMaxRanks = 1 << 16;
  if (ranks < 1 || ranks > kMaxRanks)
    return Invalid("the number of ranks is ", ranks, ", but must be from 1 to ", kMaxRanks);
  RETURN_IF_ERROR(CheckSpec(spec));
  const std::unique_ptr<Target> target = TargetFor(spec, ranks);
  JobCompiler first(spec, *target, target->properties().rates, Given(spec.parallel, ranks), 0);
  PlanSummary summary{.device = target->properties().name};
  for (const StepKind kind : KindsToPrepare(spec)) {
    ASSIGN_OR_RETURN(const CompiledStep step, first.CompileStep(kind));
    if (!summary.listing.empty()) continue;
    const PlanCost cost = EstimateCost(step.plan, *target);
    summary.actors = step.plan.step().actors_size();
    summary.kernels = cost.kernels;
    summary.collectives = cost.collectives;
    summary.predicted_step_ms = 1e3 * cost.seconds;
    summary.listing = ToString(step.plan);
  }
  RETURN_IF_ERROR(first.CompileInitialization().status());
  RETURN_IF_ERROR(first.CheckMemory(std::nullopt));
  summary.peak_bytes = first.memory().total();
  summary.variable_bytes = first.memory().variables;
  summary.arena_bytes = first.memory().arena;
  return summary;
}

}  // namespace sluice
