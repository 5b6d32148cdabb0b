// A run of a model in C++.
#include "job/trainer.h"

#include <algorithm>

#include "job/checkpoint/mapped_weights.h"
#include "job/config/job_file.h"
#include "job/record/recorder.h"
#include "job/runner/runner.h"
#include "job/train/interruption.h"
#include "job/train/run.h"

namespace sluice {
namespace {

class OwnJob final : public TrainingJob {
 public:
  absl::Status Open(const JobBuilder& job, const TrainerOptions& options) {
    if (options.out.empty()) return Refuse("out", "the run needs a folder");
    if (!options.steps && !options.epochs) return Invalid("the run needs steps or epochs");
    if (!JobSpecOf(job).trains()) return Invalid("the job has no loss to minimise; call Minimize");
    for (const EntrySpec* entry : JobSpecOf(job).entries()) RETURN_IF_ERROR(CheckTakesOnlyColumns(*entry));
    ASSIGN_OR_RETURN(Dataset::Contents train, ContentsOf("data.train", options.data.train));
    std::optional<Dataset::Contents> eval;
    if (options.data.eval) {
      ASSIGN_OR_RETURN(eval, ContentsOf("data.eval", *options.data.eval));
    }
    RETURN_IF_ERROR(SetUp(job, options, std::move(train), std::move(eval)));
    FindUses();
    return absl::OkStatus();
  }
  using TrainingJob::LoadData;

  absl::Status LoadWeights(Program& program, const Cluster& /*cluster*/) const override {
    return options().weights.empty() ? absl::OkStatus()
                                     : Annotate("weights", program.LoadWeights(options().weights));
  }

  absl::Status CheckInputsSurvive(const RunFolder& folder, bool /*overwrite*/) const override {
    return options().weights.empty() ? absl::OkStatus()
                                     : Annotate("weights", folder.CheckSurvives(options().weights));
  }

  Notes Keys() const override {
    const TrainerOptions::Data& data = options().data;
    const auto flag = [](bool value) { return value ? "true" : "false"; };
    const auto number = [](std::optional<int64_t> value) { return value ? absl::StrCat(*value) : kUnset; };
    return {{"model", "C++"},
            {"seed", absl::StrCat(spec().seed)},
            {"steps", number(options().steps)},
            {"epochs", number(options().epochs)},
            {"eval_every", number(options().eval_every)},
            {"early_stopping", number(options().early_stopping)},
            {"checkpoint.every", number(options().checkpoint.every)},
            {"checkpoint.keep", number(options().checkpoint.keep)},
            {"checkpoint.best", options().checkpoint.best},
            {"data.batch", number(data.batch)},
            {"data.shuffle", flag(data.shuffle)},
            {"data.drop_last", flag(data.drop_last)},
            {"data.mixup", absl::StrCat(data.mixup)},
            {"data.cutmix", absl::StrCat(data.cutmix)}};
  }

 private:
  static absl::Status CheckTakesOnlyColumns(const EntrySpec& entry) {
    if (entry.name == kAverageEntry)
      return Invalid("an entry is called \"", kAverageEntry, "\", which Train keeps for its own");
    if (!entry.trains()) return absl::OkStatus();
    if (!entry.inputs.empty())
      return Invalid("the job declares the input \"", entry.inputs[0].name,
                     "\", but Train declares the source's columns, and feeds no others");
    if (entry.training.GivenRates().empty()) return absl::OkStatus();
    return Invalid("the job has a GivenSchedule, which needs a loop of your own to give its rates");
  }

  absl::StatusOr<Dataset::Contents> ContentsOf(const std::string& key, const OpenedSource& source) const {
    RETURN_IF_ERROR(Annotate(key, source.status()));
    if (*source == nullptr) return Refuse(key, "there is no source");
    Dataset::Contents contents{StockSource::Of(*source), (*source)->columns()};
    if (contents.columns.empty()) return Refuse(key, "the source has no column");
    return contents;
  }

  // So that the sources can check their labels and ids before the first step. Compiling reports any fault.
  void FindUses() {
    const JobBuilder fed = Builder(/*whole_run=*/false);
    const JobSpec& job = JobSpecOf(fed);
    const absl::StatusOr<Graph> graph = Recorder::Record(job, {Mode::kEvaluate, job.batch()}, Strategy());
    if (!graph.ok()) return;
    std::map<std::string, ColumnUse> uses;
    for (const GraphInput& input : graph->inputs) {
      if (!train().columns().contains(input.name)) continue;
      uses[input.name] = {.classes = input.classes,
                          .vocabulary = input.from_end ? std::nullopt : input.indexed};
    }
    SetUses(uses);
  }
};

absl::Status LoadResults(const TrainingJob& job, const RunFolder& folder, Program& program) {
  RETURN_IF_ERROR(program.LoadWeights(folder.model_path()));
  if (!job.averages()) return absl::OkStatus();
  Runner& runner = RunnerOf(program);
  return checkpoint::WithWeightsIn(folder.average_model_path(), runner.cluster(),
                                   [&](const Tensors& average) {
                                     return runner.SetWeights(average, Coverage::kAll, WeightSet::kAverage);
                                   });
}

}  // namespace

absl::StatusOr<Program> Train(const JobBuilder& job, const TrainerOptions& options, const Cluster& cluster) {
  RETURN_IF_ERROR(cluster.status());
  const SavingOnSignals signals;
  RunOptions flags{.folder = options.out,
                   .overwrite = options.overwrite,
                   .resume = options.resume,
                   .trace = JobSpecOf(job).trace};
  AddLaunches(flags);
  ASSIGN_OR_RETURN(Run run, Run::In(options.out, flags, cluster));
  OwnJob own;
  RETURN_IF_ERROR(cluster.Agree(own.Open(job, options)));
  RETURN_IF_ERROR(own.LoadData(cluster));
  ASSIGN_OR_RETURN(RunEnd outcome, run.Train(own));
  if (outcome.signal != 0)
    return absl::CancelledError(absl::StrCat("the run was interrupted by signal ", outcome.signal));
  if (outcome.lacks_weights) RETURN_IF_ERROR(LoadResults(own, run.folder(), outcome.program));
  return std::move(outcome.program);
}

}  // namespace sluice
