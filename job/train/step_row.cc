#include "job/train/step_row.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/names.h"
#include "job/nn/figures.h"
#include "job/runner/runner.h"
#include "job/train/evaluation.h"
#include "job/train/leaderboard.h"

namespace sluice {
namespace {

// Zeros, of those that are small enough to be figures.
absl::StatusOr<Tensors> OutputsOf(Program& program, const StepKind& kind) {
  ASSIGN_OR_RETURN(const Runner::Step step, RunnerOf(program).Find(kind));
  Tensors outputs;
  for (const Port& port : step->outputs) {
    if (port.type.rank() <= 1 || port.type.size() == 1)
      outputs.try_emplace(port.name, port.type.dtype, port.type.shape);
  }
  return outputs;
}

}  // namespace

absl::Status CheckFigures(const TrainingJob& job, Program& program) {
  ASSIGN_OR_RETURN(const Tensors trained,
                   OutputsOf(program, {Mode::kTrain, RunnerOf(program).spec().batch()}));
  for (const char* name :
       {"step", "step_ms", "samples_per_s", "tokens_per_s", "mfu", "skipped", "eval_loss"}) {
    if (trained.contains(name))
      return Invalid("the model has an output \"", name, "\", but the trainer records a figure of that name");
  }
  if (!job.eval()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tensors evaluated,
                   OutputsOf(program, {Mode::kEvaluate, job.eval()->batches().Size(0)}));
  if (!evaluated.contains(kLoss) || evaluated.at(kLoss).size() != 1)
    return Invalid("in evaluation too, the loss must be one number");
  Evaluation empty(job.SumsLossParts());
  empty.Add(1, evaluated);
  std::vector<std::string> names;
  for (const auto& [name, value] : empty.figures()) {
    names.push_back(name);
    if (job.averages()) names.push_back(absl::StrCat(kAverageEntry, "_", name));
  }
  const std::string& best = job.options().checkpoint.best;
  if (!best.empty() && std::ranges::count(names, best) == 0)
    return job.Refuse("checkpoint.best", "an evaluation has no figure \"", best, "\"; it has ",
                      absl::StrJoin(names, ", "));
  if (HigherIsBetter(job.options()).has_value()) return absl::OkStatus();
  return job.Refuse("checkpoint.best", "\"", best,
                    "\" is the model's own figure, so set checkpoint.higher_is_better");
}

void AddOutputs(const std::string& entry, const Tensors& outputs, JsonLine& row) {
  const auto add = [&](const std::string& name) {
    const Tensor& value = outputs.at(name);
    const std::string key = entry.empty() ? name : absl::StrCat(entry, "/", name);
    IsFloat(value.dtype()) ? row.Add(key, static_cast<float>(value.At(0)))
                           : row.Add(key, static_cast<int64_t>(value.At(0)));
  };
  add(kLoss);
  add(std::string(kLearningRateOutput));
  for (const auto& [name, value] : outputs) {
    if (value.size() == 1 && name != kLoss && name != kLearningRateOutput && name != kTargetsSeen &&
        !name.starts_with(kOptimizerPrefix))
      add(name);
  }
}

Throughput::Throughput(const TrainingJob& job, Program& program)
    : tokens_per_sample_(job.train().tokens_per_sample()) {
  Runner& runner = RunnerOf(program);
  const int64_t batch = runner.spec().batch();
  double flops = 0;
  for (const std::string& entry : job.TrainingEntries()) {
    // They are compiled already.
    if (const absl::StatusOr<Runner::Step> step = runner.Find({Mode::kTrain, batch, entry}); step.ok())
      flops += (*step)->model_flops;
  }
  if (const std::optional<double> peak = runner.device().PeakFlops(runner.spec().precision))
    least_seconds_ = flops / static_cast<double>(batch) / *peak / runner.cluster().size();
}

void Throughput::AddTo(JsonLine& row, int64_t samples, double milliseconds) const {
  const double rate = static_cast<double>(samples) / milliseconds * 1000;
  row.Add("samples_per_s", static_cast<float>(rate));
  if (tokens_per_sample_ > 0)
    row.Add("tokens_per_s", static_cast<float>(rate * static_cast<double>(tokens_per_sample_)));
  if (least_seconds_) row.Add("mfu", static_cast<float>(rate * *least_seconds_));
  row.Add("step_ms", milliseconds);
}

}  // namespace sluice
