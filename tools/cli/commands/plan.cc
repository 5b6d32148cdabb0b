// `sluice plan`: a job's predicted costs.
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/observe/plan_page.h"
#include "job/planner/detailed_plan.h"
#include "job/planner/layouts.h"
#include "job/setup/job_setup.h"
#include "job/train/report.h"
#include "tools/cli/commands/commands.h"

namespace sluice {
namespace {

std::string ToJson(const DetailedPlan& details, int64_t ranks) {
  const PlanSummary& plan = details.summary;
  const MemoryNeed& memory = details.appraisal.largest().memory;
  const Parallel& layout = plan.parallel;
  return JsonLine()
      .Add("device", plan.device)
      .Add("ranks", ranks)
      .Add("data", ranks / *layout.tensor / *layout.pipeline / *layout.context)
      .Add("expert", int64_t{*layout.expert})
      .Add("context", int64_t{*layout.context})
      .Add("interleave", int64_t{*layout.interleave})
      .Add("tensor", int64_t{*layout.tensor})
      .Add("pipeline", int64_t{*layout.pipeline})
      .Add("micro_batches", int64_t{*layout.micro_batches})
      .Add("shard", NameOf(*layout.shard))
      .AddFlag("recompute", *layout.recompute)
      .Add("peak_bytes", plan.peak_bytes)
      .Add("variable_bytes", plan.variable_bytes)
      .Add("optimizer_bytes", plan.optimizer_bytes)
      .Add("constant_bytes", memory.constants)
      .Add("arena_bytes", plan.arena_bytes)
      .Add("gathered_bytes", plan.gathered_bytes)
      .Add("saving_bytes", memory.saving)
      .Add("actors", plan.actors)
      .Add("kernels", plan.kernels)
      .Add("collectives", plan.collectives)
      .Add("moved_bytes", details.appraisal.largest().cost.moved_bytes)
      .Add("sent_bytes", plan.sent_bytes)
      .Add("bubble", static_cast<float>(plan.bubble))
      .Add("predicted_step_ms", static_cast<float>(plan.predicted_step_ms))
      .Add("explanation", plan.explanation)
      .Finish();
}

std::string ToText(const PlanSummary& plan, int ranks, bool kernels) {
  return absl::StrCat(kernels ? plan.listing + "\n" : "", Plural(ranks, "rank"), " of ", plan.device, "\n",
                      plan.explanation);
}

}  // namespace

absl::Status PlanJob(const JobOptions& options, std::optional<int> ranks, PlanForm form) {
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Open(options));
  const int rank_count = ranks.value_or(setup.file().job.launch().nproc_per_node());
  ASSIGN_OR_RETURN(const DetailedPlan plan, setup.Plan(rank_count, /*keep_plans=*/form == PlanForm::kPage));
  if (form == PlanForm::kPage) {
    Print(PlanPage(options.path, plan));
  } else if (form == PlanForm::kJson) {
    Print(ToJson(plan, rank_count));
  } else {
    Print(ToText(plan.summary, rank_count, form == PlanForm::kWithKernels));
  }
  return absl::OkStatus();
}

}  // namespace sluice
