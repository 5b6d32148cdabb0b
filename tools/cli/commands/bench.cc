// `sluice bench`: a job's measured costs.
#include <cmath>
#include <utility>
#include <vector>

#include "core/backend/mesh.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/nn/figures.h"
#include "job/setup/job_setup.h"
#include "job/train/divergence.h"
#include "job/train/report.h"
#include "job/train/skipped_images.h"
#include "job/train/timing.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/profile.h"

namespace sluice {
namespace {

SkippedImages AccountOfSkipping(const JobSetup& setup) {
  return {kWarmUpSteps + setup.steps(), [](const std::string& line) { Print(line + "\n"); }};
}

absl::StatusOr<Timing> TimeSteps(const JobSetup& setup, bool profile, const Cluster& cluster) {
  std::vector<double> laps;
  SkippedImages skipped = AccountOfSkipping(setup);
  DivergenceWatch watch;
  Stopwatch clock;
  ASSIGN_OR_RETURN(Program program, setup.Compile(setup.Builder(/*whole_run=*/false), cluster));
  RETURN_IF_ERROR(setup.LoadWeights(program, cluster));
  const double compile_ms = clock.LapMilliseconds();
  if (cluster.rank() == 0) {
    Print(absl::StrCat("timing ", Plural(setup.steps(), "step"), " on ", Plural(cluster.size(), "rank"),
                       " of ", program.device(), "\n"));
    for (const std::string& notice : program.notices()) Print(notice + "\n");
  }
  for (int64_t step = 0; step - kWarmUpSteps < setup.steps(); ++step) {
    StepRequest request = setup.train().Request(step);
    request.consume = [&, step](const Tensors& outputs) {
      laps.push_back(clock.LapMilliseconds());
      if (const double loss = outputs.at(kLoss).At(0); !std::isfinite(loss))
        return NotWorthTiming(absl::StrCat("the loss is ", loss, " at step ", step + 1));
      watch.See(step + 1, outputs);
      if (watch.diverged()) return NotWorthTiming(watch.symptom());
      if (cluster.rank() != 0 || !outputs.contains(kTargetsSeen)) return absl::OkStatus();
      return skipped.See(setup.train(), step, outputs.at(kTargetsSeen)).status();
    };
    RETURN_IF_ERROR(program.Submit(std::move(request)));
  }
  RETURN_IF_ERROR(program.Wait());
  if (profile) {
    ASSIGN_OR_RETURN(const std::string tables, Profile(program, setup.steps(), [&](int64_t step) {
                       return setup.train().Request(step);
                     }));
    if (cluster.rank() == 0) Print(tables);
  }
  return Timing{WarmMedian(laps), compile_ms};
}

// The mean, up to the moment when the slowest rank is done.
absl::StatusOr<Timing> TimeLoading(const JobSetup& setup, const Cluster& cluster) {
  if (setup.train().synthetic()) {
    return setup.file().places.Blame("data.train.synthetic",
                                     Invalid("it stays on the device, so --data-only has nothing to time"));
  }
  const Dataset& data = setup.train();
  if (cluster.rank() == 0 && data.photos() != nullptr) {
    Print(absl::StrCat("loading with ", Plural(data.photos()->loader().threads(), "thread"), " on ",
                       Plural(cluster.size(), "rank"), "\n"));
  }
  // No targets are gathered here, so rank 0 knows only of its own rows.
  const bool counts_skipped = cluster.rank() == 0 && setup.file().job.data().image().skip_unreadable();
  SkippedImages skipped = AccountOfSkipping(setup);
  Tensors buffers;
  const auto load = [&](int64_t begin, int64_t end) -> absl::Status {
    for (int64_t step = begin; step < end; ++step) {
      const Range rows = ShareOf(data.batches().Size(step), cluster.size(), cluster.rank());
      if (buffers.empty() || buffers.begin()->second.shape()[0] != rows.size)
        buffers = data.NewRows(rows.size);
      RETURN_IF_ERROR(data.Read(step, rows.begin, buffers));
      if (counts_skipped) RETURN_IF_ERROR(skipped.See(data, step, buffers[kTarget]).status());
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(cluster.Agree(load(0, kWarmUpSteps)));
  Stopwatch clock;
  RETURN_IF_ERROR(cluster.Agree(load(kWarmUpSteps, kWarmUpSteps + setup.steps())));
  return Timing{.step_ms = clock.LapMilliseconds() / static_cast<double>(setup.steps())};
}

}  // namespace

absl::Status BenchJob(const JobOptions& options, bool data_only, const Cluster& cluster, bool profile) {
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Load(options, cluster));
  if (setup.steps() == 0) {
    return setup.file().places.Blame(setup.file().job.has_steps() ? "steps" : "epochs", NothingToTime());
  }
  if (cluster.rank() == 0) {
    for (const std::string& notice : setup.DataNotices()) Print(notice + "\n");
  }
  ASSIGN_OR_RETURN(const Timing timing,
                   data_only ? TimeLoading(setup, cluster) : TimeSteps(setup, profile, cluster));
  if (cluster.rank() != 0) return absl::OkStatus();
  double samples = 0;
  for (int64_t step = 0; step < setup.steps(); ++step) {
    samples += static_cast<double>(setup.train().batches().Size(kWarmUpSteps + step));
  }
  PrintTiming(timing, samples / static_cast<double>(setup.steps()));
  return absl::OkStatus();
}

}  // namespace sluice
