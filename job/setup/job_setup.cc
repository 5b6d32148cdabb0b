#include "job/setup/job_setup.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/planner/detailed_plan.h"
#include "job/setup/job_optimizer.h"
#include "job/setup/wiring.h"

namespace sluice {
namespace {

TrainerOptions OptionsOf(const config::Job& job) {
  const config::Data& data = job.data();
  const auto given = [](bool has, int64_t value) { return has ? std::optional(value) : std::nullopt; };
  return {.data = {.batch = data.batch(),
                   .shuffle = data.shuffle(),
                   .drop_last = data.drop_last(),
                   .eval_samples = given(data.has_eval_samples(), data.eval_samples()),
                   .mixup = data.mixup(),
                   .cutmix = data.cutmix()},
          .steps = given(job.has_steps(), job.steps()),
          .epochs = given(job.has_epochs(), job.epochs()),
          .eval_every = given(job.has_eval_every(), job.eval_every()),
          .early_stopping = given(job.has_early_stopping(), job.early_stopping()),
          .checkpoint = {given(job.checkpoint().has_every(), job.checkpoint().every()),
                         job.checkpoint().keep(), job.checkpoint().best()}};
}

}  // namespace

absl::StatusOr<JobSetup> JobSetup::Open(const JobOptions& options) {
  ASSIGN_OR_RETURN(JobFile read, JobFile::Read(options.path, options.overrides));
  auto file = std::make_unique<JobFile>(std::move(read));
  ASSIGN_OR_RETURN(JobModel model, JobModel::Open(*file, JobFile::Use::kTraining,
                                                  options.resumed.value_or(std::set<std::string>())));
  // Weights that were refused have not decided the model's size. A plan may come before their download.
  if (std::error_code error; !options.resumed && std::filesystem::exists(file->job.model().weights(), error))
    RETURN_IF_ERROR(model.CheckWeights());
  JobSetup setup(options, std::move(file), std::move(model));
  RETURN_IF_ERROR(setup.Build());
  return setup;
}

absl::StatusOr<JobSetup> JobSetup::Load(const JobOptions& options, const Cluster& cluster) {
  absl::StatusOr<JobSetup> setup = Open(options);
  RETURN_IF_ERROR(cluster.Agree(setup.ok() ? setup->CheckRuns() : setup.status()));
  RETURN_IF_ERROR(setup->LoadData(cluster));
  return setup;
}

absl::Status JobSetup::CheckRuns() const {
  if (!given_.resumed) RETURN_IF_ERROR(model_.CheckWeights());
  if (file_->job.length_case() != config::Job::LENGTH_NOT_SET) return absl::OkStatus();
  return Invalid(file_->places.Of(""), ": missing key \"steps\" or \"epochs\"");
}

absl::Status JobSetup::Build() {
  const config::Job& job = file_->job;
  ASSIGN_OR_RETURN(Wiring wiring, Wiring::Of(*file_, model_, Mode::kTrain));
  std::optional<Dataset::Contents> eval;
  if (job.data().has_eval()) {
    ASSIGN_OR_RETURN(Wiring evaluation, Wiring::Of(*file_, model_, Mode::kEvaluate));
    eval = std::move(evaluation.contents);
  }
  if (!wiring.unused.empty())
    AddNotice(absl::StrCat("note: neither the model nor the loss uses these columns of data.train: ",
                           absl::StrJoin(wiring.unused, ", ")));

  JobBuilder job_builder(wiring.WithLoss(*file_, model_));
  model_.Configure(job_builder, given_);
  model_.ConfigureTraining(job_builder);

  TrainerOptions trainer = OptionsOf(job);
  Mixer mixed;
  if (trainer.data.mixup > 0 || trainer.data.cutmix > 0) {
    const auto labelled = [](const Wiring::Term& term) { return !term.target.empty(); };
    const auto term = std::ranges::find_if(wiring.terms, labelled);
    if (wiring.inputs.size() != 1 || std::ranges::count_if(wiring.terms, labelled) != 1 ||
        term->classes == 0 || term->keys->has_ignore())
      return Refuse(trainer.data.mixup > 0 ? "data.mixup" : "data.cutmix",
                    "it needs one input, and one cross_entropy of labels with no ignore");
    mixed.input = wiring.inputs.begin()->second;
    mixed.target = term->target;
    trainer.data.classes = term->classes;
  }
  RETURN_IF_ERROR(SetUp(job_builder, trainer, std::move(wiring.contents), std::move(eval), mixed));
  return AddOptimizerOf(*file_, model_.family(), steps(), builder());
}

absl::Status JobSetup::Locate(const absl::Status& status) const {
  return model_.Locate(TrainingJob::Locate(status));
}

absl::StatusOr<DetailedPlan> JobSetup::Plan(int ranks, bool keep_plans) const {
  absl::StatusOr<DetailedPlan> plan = PlanInDetail(JobSpecOf(Builder(/*whole_run=*/true)), ranks, keep_plans);
  if (!plan.ok()) return Locate(plan.status());
  return plan;
}

}  // namespace sluice
