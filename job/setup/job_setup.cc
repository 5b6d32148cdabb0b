#include "job/setup/job_setup.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>
#include <vector>

#include "core/backend/tensor_type.h"
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/ops.h"
#include "job/planner/detailed_plan.h"
#include "job/ranks/cluster_state.h"
#include "job/record/job_spec.h"
#include "job/train/job_changes.h"

namespace sluice {
namespace {

Value MoveAxis1Last(Value x) {
  const size_t rank = x.shape().size();
  return Transpose(x, Layout::ChannelsLast(rank).Order(rank));
}

Model WithLoss(const JobModel& model, const config::Job& job, const Dataset& data) {
  std::optional<PixelInput> pixels;
  if (data.photos() != nullptr) pixels = data.photos()->pixel_input();
  return [model, &job, pixels, classes_first = data.classes_first()](const Scope& scope,
                                                                     const Inputs& inputs) -> Outputs {
    Value input = pixels ? pixels->Images(scope, inputs) : inputs[kInput];
    if (input.dtype() != model.input_type()) input = Cast(input, model.input_type());
    Value output = model(scope, input);
    if (classes_first && output.shape().size() > 2) output = MoveAxis1Last(output);
    const Value target = inputs[kTarget];
    Outputs outputs = ObjectiveOf(job).measure(job, output, target, scope.training());
    if (job.data().image().skip_unreadable()) outputs[kTargetsSeen] = target;
    return outputs;
  };
}

Optimizer OptimizerOf(const config::Optimizer& keys) {
  Optimizer optimizer;
  const auto offer = [&]<typename Rule>(const Rule&) {
    if (config::KindOf(keys).name() == Rule::kKey) optimizer = config::Bind<Rule>(config::KeysOfKind(keys));
  };
  std::apply([&](const auto&... rules) { (offer(rules), ...); }, StockOptimizers());
  return optimizer;
}

Schedule ScheduleOf(const config::Schedule& schedule, int64_t steps) {
  if (schedule.has_cosine()) {
    const config::Schedule::Cosine& cosine = schedule.cosine();
    // A run may be cut so short that it never leaves the warm-up.
    const int64_t total =
        cosine.has_total_steps() ? cosine.total_steps() : std::max(steps - 1, cosine.warmup_steps()) + 1;
    return CosineSchedule{total, cosine.warmup_steps(), cosine.min_lr()};
  }
  if (schedule.has_wsd()) {
    auto wsd = config::Bind<WsdSchedule>(schedule.wsd());
    if (!schedule.wsd().has_total_steps())
      wsd.total_steps = std::max(steps, wsd.warmup_steps + wsd.decay_steps);
    return wsd;
  }
  if (schedule.has_step()) {
    return StepSchedule{schedule.step().step_size(), schedule.step().gamma(), schedule.step().warmup_steps()};
  }
  return ConstantSchedule{schedule.constant().warmup_steps()};
}

Parallel ParallelOf(const config::Parallel& keys) {
  constexpr Shard kShards[config::Parallel::Shard_ARRAYSIZE] = {Shard::kNone, Shard::kOptimizer,
                                                                Shard::kGradients, Shard::kParameters};
  Parallel parallel{.automatic = keys.auto_()};
  if (keys.has_tensor()) parallel.tensor = keys.tensor();
  if (keys.has_pipeline()) parallel.pipeline = keys.pipeline();
  if (keys.has_micro_batches()) parallel.micro_batches = keys.micro_batches();
  if (keys.has_shard()) parallel.shard = kShards[keys.shard()];
  if (keys.has_recompute()) parallel.recompute = keys.recompute();
  if (keys.gradient_traffic() == config::Parallel::BF16) parallel.gradient_traffic = GradientTraffic::kBf16;
  return parallel;
}

}  // namespace

absl::StatusOr<int> RanksOfJob(const JobOptions& options) {
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(options.path, options.overrides));
  return file.job.launch().nproc_per_node();
}

absl::StatusOr<JobSetup> JobSetup::Open(const JobOptions& options) {
  ASSIGN_OR_RETURN(JobFile read, JobFile::Read(options.path, options.overrides));
  auto file = std::make_unique<JobFile>(std::move(read));
  ASSIGN_OR_RETURN(JobModel model, JobModel::Open(*file, JobFile::Use::kTraining,
                                                  options.resumed.value_or(std::set<std::string>())));
  // Weights that were refused have not decided the model's size. A plan may come before their download.
  if (std::error_code error; !options.resumed && std::filesystem::exists(file->job.model().weights(), error))
    RETURN_IF_ERROR(model.CheckWeights());
  RETURN_IF_ERROR(model.CheckTakesSamples());
  ASSIGN_OR_RETURN(Dataset train, Dataset::Open(*file, model, Mode::kTrain));
  JobSetup setup(options, std::move(file), std::move(model), std::move(train));
  if (setup.file_->job.data().has_eval()) RETURN_IF_ERROR(setup.OpenEvaluation());
  RETURN_IF_ERROR(setup.CheckKeysAgree());
  return setup;
}

absl::StatusOr<JobSetup> JobSetup::Load(const JobOptions& options, const Cluster& cluster) {
  absl::StatusOr<JobSetup> setup = Open(options);
  RETURN_IF_ERROR(cluster.Agree(setup.ok() ? setup->LoadData(RanksSharingCores(cluster)) : setup.status()));
  RETURN_IF_ERROR(CheckRanksAgree(*setup, cluster));
  return setup;
}

absl::Status JobSetup::OpenEvaluation() {
  ASSIGN_OR_RETURN(Dataset eval, Dataset::Open(*file_, model_, Mode::kEvaluate));
  if (eval.synthetic() != train_.synthetic()) {
    return file_->places.Blame("data.eval", Invalid("synthetic and real data cannot be mixed in one job"));
  }
  if (eval.InputShape(1) != train_.InputShape(1)) {
    return file_->places.Blame("data.eval",
                               Invalid("one sample is ", ToString(eval.InputShape(1)), " here, but ",
                                       ToString(train_.InputShape(1)), " in data.train"));
  }
  if (eval.TargetShape(1) != train_.TargetShape(1)) {
    return file_->places.Blame("data.eval",
                               Invalid("one target is ", ToString(eval.TargetShape(1)), " here, but ",
                                       ToString(train_.TargetShape(1)), " in data.train"));
  }
  eval_ = std::move(eval);
  return absl::OkStatus();
}

absl::Status JobSetup::CheckKeysAgree() const {
  const config::Job& job = file_->job;
  const auto refuse = [&](const std::string& key, const auto&... parts) {
    return file_->places.Blame(key, Invalid(parts...));
  };
  const bool trains = job.length_case() == config::Job::LENGTH_NOT_SET || job.steps() + job.epochs() > 0;
  if (trains && train_.batches().per_epoch() == 0) {
    return refuse("data.batch", "data.train has only ", train_.batches().samples, " samples, so a batch of ",
                  job.data().batch(), " is never full; lower it, or set drop_last to false");
  }
  if (job.label_smoothing() > 0 && !ObjectiveOf(job).classifies)
    return refuse("label_smoothing", "mse has no labels");
  if (job.has_eval_every() && !eval_) return refuse("eval_every", "the job has no data.eval");
  if (job.optimizer().sgd().nesterov() && job.optimizer().sgd().momentum() == 0) {
    return refuse("optimizer.sgd.nesterov", "needs a momentum above 0");
  }
  if (const config::Schedule::Wsd& wsd = job.optimizer().schedule().wsd(); wsd.has_decay_steps()) {
    const bool has_length = job.steps() + job.epochs() > 0;
    const int64_t total = wsd.has_total_steps() ? wsd.total_steps() : steps();
    if ((has_length || wsd.has_total_steps()) && total < wsd.warmup_steps() + wsd.decay_steps()) {
      return refuse("optimizer.schedule.wsd", "its ", total, " steps have no room for ", wsd.warmup_steps(),
                    " of warm-up and ", wsd.decay_steps(), " of decay; see total_steps");
    }
  }
  const config::Schedule::Cosine& cosine = job.optimizer().schedule().cosine();
  if (cosine.has_total_steps() && cosine.total_steps() <= cosine.warmup_steps()) {
    return refuse("optimizer.schedule.cosine.total_steps", "must be above warmup_steps, which is ",
                  cosine.warmup_steps(), ", not ", cosine.total_steps());
  }
  return absl::OkStatus();
}

absl::Status JobSetup::LoadData(int local_ranks) {
  if (!options_.resumed) RETURN_IF_ERROR(model_.CheckWeights());
  if (file_->job.length_case() == config::Job::LENGTH_NOT_SET) {
    return Invalid(file_->places.Of(""), ": missing key \"steps\" or \"epochs\"");
  }
  RETURN_IF_ERROR(train_.Load(local_ranks));
  return eval_ ? eval_->Load(local_ranks) : absl::OkStatus();
}

int64_t JobSetup::steps() const {
  const config::Job& job = file_->job;
  return job.has_steps() ? job.steps() : (job.has_epochs() ? job.epochs() : 1) * train_.batches().per_epoch();
}

bool JobSetup::EvaluatesAfter(int64_t step) const {
  const config::Job& job = file_->job;
  if (!eval_ || step == 0) return false;
  if (job.has_eval_every()) return step % job.eval_every() == 0;
  return job.has_epochs() && step % train_.batches().per_epoch() == 0;
}

std::vector<std::string> JobSetup::DataNotices() const {
  std::vector<std::string> notices;
  for (const Dataset* data : {&train_, eval_ ? &*eval_ : nullptr}) {
    if (data == nullptr || data->photos() == nullptr) continue;
    const std::string ignored = data->photos()->images().DescribeIgnored();
    if (!ignored.empty()) notices.push_back("note: " + ignored);
  }
  // Both may be one folder.
  notices.erase(std::ranges::unique(notices).begin(), notices.end());
  return notices;
}

void JobSetup::DeclareInputs(JobBuilder& builder, bool with_evaluation) const {
  const Batches& batches = train_.batches();
  int64_t rows = std::min(batches.batch, batches.samples);
  // Micro-batches must divide the job's batch, and need not divide a set that is smaller than that.
  if (const int parts = file_->job.parallel().micro_batches(); rows % parts != 0)
    rows = batches.batch % parts == 0 ? RoundUp(rows, parts) : batches.batch;
  if (train_.synthetic()) {
    const auto draw = [&](const char* name, const Shape& shape, DType dtype, int64_t ids) {
      builder.SyntheticInput(
          name, shape, dtype,
          IsFloat(dtype) ? Initializer::Normal(0, 1) : Initializer::Uniform(0, static_cast<double>(ids)));
    };
    draw(kInput, train_.InputShape(rows), train_.input_type(), train_.vocabulary());
    draw(kTarget, train_.TargetShape(rows), train_.target_type(), train_.classes());
  } else {
    for (const auto& [name, type] : train_.RowTypes(rows)) builder.Input(name, type.shape, type.dtype);
  }
  // Only an epoch's last batch can be short.
  if (!batches.drop_last && batches.samples % rows != 0) {
    builder.Prepare(Mode::kTrain, batches.samples % rows);
  }
  if (!with_evaluation || !eval_) return;
  const Batches& eval = eval_->batches();
  for (const int64_t size : std::set{eval.Size(0), eval.Size(eval.per_epoch() - 1)}) {
    builder.Prepare(Mode::kEvaluate, size);
  }
}

JobBuilder JobSetup::Builder(bool with_evaluation) const {
  const config::Job& job = file_->job;
  JobBuilder builder(WithLoss(model_, job, train_));
  model_.Configure(builder, options_);
  DeclareInputs(builder, with_evaluation);
  builder.Minimize(kLoss, OptimizerOf(job.optimizer()), ScheduleOf(job.optimizer().schedule(), steps()))
      .Parallelize(ParallelOf(job.parallel()))
      .SyncBatchNorm(job.parallel().sync_batch_norm());
  for (const std::string& pattern : model_.FreezePatterns()) builder.Freeze(pattern);
  if (job.optimizer().has_clip_norm()) builder.ClipGradients(job.optimizer().clip_norm());
  builder.spec_->saves_weights = true;
  builder.spec_->saves_checkpoints = saves_checkpoints();
  return builder;
}

// The API knows nothing of keys, but says which setting is at fault. Errors in the model have their place.
absl::Status JobSetup::Locate(const absl::Status& status) const {
  using enum Cause::Kind;
  if (!absl::IsInvalidArgument(status)) return status;
  const Cause cause = CauseOf(status);
  const Batches& batches = train_.batches();
  if (const int64_t last = batches.samples % batches.batch;
      !batches.drop_last && last != 0 && cause == Cause{kLoneValue, last}) {
    return file_->places.Blame("data.drop_last",
                               Invalid("an epoch's last batch has ", last, " of the ", batches.samples,
                                       " samples, which is too few; drop it. ", status.message()));
  }
  const std::map<Cause::Kind, std::string> keys{
      {kFreezePattern, absl::StrCat("model.freeze[", cause.number, "]")},
      {kFreeze, "model.freeze"},
      {kMemoryLimit, "parallel.memory_limit"},
      {kMicroBatches, "parallel.micro_batches"},
      {kPipeline, "parallel.pipeline"},
      {kTensor, "parallel.tensor"},
      {kModel, model_.key()},
      {kBatch, "data.batch"},
      {kDevice, "device"}};
  const auto key = keys.find(cause.kind);
  return key == keys.end() ? status : file_->places.Blame(key->second, status);
}

absl::StatusOr<Program> JobSetup::Compile(const JobBuilder& builder, const Cluster& cluster) const {
  absl::StatusOr<Program> program = builder.Compile(cluster);
  if (!program.ok()) return Locate(program.status());
  return program;
}

absl::Status JobSetup::LoadWeights(Program& program, const Cluster& cluster) const {
  return model_.LoadWeights(program, cluster);
}

absl::StatusOr<DetailedPlan> JobSetup::Plan(int ranks, bool keep_plans) const {
  absl::StatusOr<DetailedPlan> plan =
      PlanInDetail(*Builder(/*with_evaluation=*/true).spec_, ranks, keep_plans);
  if (!plan.ok()) return Locate(plan.status());
  return plan;
}

}  // namespace sluice
