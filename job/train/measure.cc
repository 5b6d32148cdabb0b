// `sluice bench` and `sluice plan`: a job's costs, measured or predicted. Neither writes a file.
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/mesh.h"
#include "core/status.h"
#include "core/tensor_type.h"
#include "job/train/commands.h"
#include "job/train/job_setup.h"
#include "job/train/report.h"
#include "job/train/timing.h"

namespace sluice {
namespace {

absl::StatusOr<Timing> TimeSteps(const JobSetup& setup, const Cluster& cluster) {
  std::vector<double> laps;
  Stopwatch clock;
  ASSIGN_OR_RETURN(Program program, setup.Compile(setup.Builder(/*with_evaluation=*/false), cluster));
  const double compile_ms = clock.LapMilliseconds();
  if (cluster.rank() == 0) {
    Print(absl::StrCat("timing ", Plural(setup.steps(), "step"), " on ", Plural(cluster.size(), "rank"),
                       " of ", program.device(), "\n"));
  }
  for (int64_t step = 0; step - kWarmUpSteps < setup.steps(); ++step) {
    StepRequest request = setup.train().Request(step);
    request.consume = [&](const Tensors& /*outputs*/) {
      laps.push_back(clock.LapMilliseconds());
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(program.Submit(std::move(request)));
  }
  RETURN_IF_ERROR(program.Wait());
  return Timing{WarmMedian(laps), compile_ms};
}

absl::Status LoadBatches(const Dataset& data, int64_t begin, int64_t end, const Cluster& cluster) {
  Tensors buffers;
  for (int64_t step = begin; step < end; ++step) {
    const Range rows = ShareOf(data.batches().Size(step), cluster.size(), cluster.rank());
    if (buffers.empty() || buffers[kInput].shape()[0] != rows.size) buffers = data.NewRows(rows.size);
    RETURN_IF_ERROR(data.Read(step, rows.begin, buffers));
  }
  return absl::OkStatus();
}

// The mean, up to the moment when the slowest rank is done.
absl::StatusOr<Timing> TimeLoading(const JobSetup& setup, const Cluster& cluster) {
  if (setup.train().synthetic()) {
    return setup.file().places.Blame("data.train.synthetic",
                                     Invalid("it stays on the device, so --data-only has nothing to time"));
  }
  RETURN_IF_ERROR(cluster.Agree(LoadBatches(setup.train(), 0, kWarmUpSteps, cluster)));
  Stopwatch clock;
  RETURN_IF_ERROR(
      cluster.Agree(LoadBatches(setup.train(), kWarmUpSteps, kWarmUpSteps + setup.steps(), cluster)));
  return Timing{.step_ms = clock.LapMilliseconds() / static_cast<double>(setup.steps())};
}

}  // namespace

absl::Status BenchJob(const JobOptions& options, bool data_only, const Cluster& cluster) {
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Load(options, cluster));
  if (setup.steps() == 0) {
    return setup.file().places.Blame(setup.file().job.has_steps() ? "steps" : "epochs", NothingToTime());
  }
  ASSIGN_OR_RETURN(const Timing timing, data_only ? TimeLoading(setup, cluster) : TimeSteps(setup, cluster));
  if (cluster.rank() != 0) return absl::OkStatus();
  double samples = 0;
  for (int64_t step = 0; step < setup.steps(); ++step) {
    samples += static_cast<double>(setup.train().batches().Size(kWarmUpSteps + step));
  }
  PrintTiming(timing, samples / static_cast<double>(setup.steps()));
  return absl::OkStatus();
}

absl::Status PlanJob(const JobOptions& options, std::optional<int> ranks, bool json) {
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Open(options));
  const int rank_count = ranks.value_or(setup.file().job.launch().nproc_per_node());
  ASSIGN_OR_RETURN(const PlanSummary plan, setup.Plan(rank_count));
  if (json) {
    Print(JsonLine()
              .Add("device", plan.device)
              .Add("ranks", int64_t{rank_count})
              .Add("peak_bytes", plan.peak_bytes)
              .Add("variable_bytes", plan.variable_bytes)
              .Add("arena_bytes", plan.arena_bytes)
              .Add("actors", plan.actors)
              .Add("kernels", plan.kernels)
              .Add("collectives", plan.collectives)
              .Add("predicted_step_ms", static_cast<float>(plan.predicted_step_ms))
              .Finish());
    return absl::OkStatus();
  }
  Print(absl::StrFormat(
      "%s\n%s of %s; on the largest:\n  memory  %s (variables %s, arena %s)\n"
      "  a step  %s, %s, %s; about %.1f ms\n",
      plan.listing, Plural(rank_count, "rank"), plan.device, FormatBytes(plan.peak_bytes),
      FormatBytes(plan.variable_bytes), FormatBytes(plan.arena_bytes), Plural(plan.actors, "actor"),
      Plural(plan.kernels, "kernel"), Plural(plan.collectives, "collective"), plan.predicted_step_ms));
  return absl::OkStatus();
}

}  // namespace sluice
