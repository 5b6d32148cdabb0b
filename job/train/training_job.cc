#include "job/train/training_job.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <tuple>
#include <utility>

#include "job/cuda/loader.h"
#include "job/nn/figures.h"
#include "job/ranks/cluster_state.h"
#include "job/train/job_changes.h"

namespace sluice {
namespace {

// Gives the loss the name under which the trainer looks for it.
Model NamingLoss(Model model, const std::string& loss) {
  if (!model) return model;
  return [=](const Scope& scope, const Inputs& inputs) {
    Outputs outputs = model(scope, inputs);
    if (!outputs.contains(loss)) {
      scope.Fail(
          absl::StrCat("the model has no output \"", loss, "\" to minimise; it has ", ListNames(outputs)));
    } else if (loss != kLoss && !outputs.try_emplace(kLoss, outputs[loss]).second) {
      scope.Fail(absl::StrCat("the model minimises \"", loss, "\", so no other output may be called \"",
                              kLoss, "\""));
    }
    if (loss != kLoss) outputs.erase(loss);
    return outputs;
  };
}

Model ShowingTargets(Model model) {
  if (!model) return model;
  return [model = std::move(model)](const Scope& scope, const Inputs& inputs) {
    const Value targets = inputs[kTarget];
    Outputs outputs = model(scope, inputs);
    outputs[kTargetsSeen] = targets;
    return outputs;
  };
}

}  // namespace

absl::Status TrainingJob::SetUp(const JobBuilder& builder, const TrainerOptions& options,
                                Dataset::Contents train, std::optional<Dataset::Contents> eval,
                                Mixer columns_to_mix) {
  builder_ = builder;
  options_ = options;
  RETURN_IF_ERROR(CheckOptions());
  const TrainerOptions::Data& data = options.data;
  std::optional<Mixer> mixer;
  if (data.mixup != 0 || data.cutmix != 0) {
    mixer = {data.mixup,
             data.cutmix,
             data.classes,
             spec().seed,
             std::move(columns_to_mix.input),
             std::move(columns_to_mix.target)};
    if (train.columns.contains(mixer->input)) mixer->sample = train.columns[mixer->input].shape;
    RETURN_IF_ERROR(Annotate(Label(data.mixup != 0 ? "data.mixup" : "data.cutmix"),
                             train.source == nullptr ? Invalid("synthetic data has no samples to mix")
                                                     : mixer->Check(train.columns)));
  }
  const bool gpu =
      spec().device == DeviceKind::kCuda || (spec().device == DeviceKind::kAuto && VisibleGpus() > 0);
  const auto open = [&](Dataset::Contents contents, Mode mode,
                        std::optional<Dataset>& dataset) -> absl::Status {
    const bool trains = mode == Mode::kTrain;
    Batches batches{.samples = contents.source ? contents.source->samples() : data.batch,
                    .batch = data.batch,
                    .drop_last = trains && data.drop_last};
    if (batches.samples < 1)
      return Refuse(trains ? "data.train" : "data.eval", "there is no data: it has ", batches.samples,
                    " samples");
    if (trains && data.shuffle) batches.shuffle_seed = spec().seed;
    if (!trains && data.eval_samples.value_or(batches.samples) < batches.samples)
      batches.spread_over = std::exchange(batches.samples, *data.eval_samples);
    if (contents.source) RETURN_IF_ERROR(contents.source->Accept(contents.columns));
    dataset.emplace(std::move(contents), mode, batches, gpu, mixer);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(open(std::move(train), Mode::kTrain, train_));
  if (eval) RETURN_IF_ERROR(open(*std::move(eval), Mode::kEvaluate, eval_));
  return CheckSetsAgree();
}

absl::Status TrainingJob::CheckOptions() const {
  constexpr int64_t kMostEpochs = std::numeric_limits<int32_t>::max();
  const std::tuple<const char*, std::optional<int64_t>, int64_t> least[] = {
      {"data.batch", options_.data.batch, 1},
      {"data.eval_samples", options_.data.eval_samples, 1},
      {"steps", options_.steps, 0},
      {"epochs", options_.epochs, 0},
      {"eval_every", options_.eval_every, 1},
      {"early_stopping", options_.early_stopping, 1},
      {"checkpoint.every", options_.checkpoint.every, 1},
      {"checkpoint.keep", options_.checkpoint.keep, 0}};
  for (const auto& [key, value, bound] : least) {
    if (value.value_or(bound) < bound) return Refuse(key, "it is ", *value, ", but must be at least ", bound);
  }
  if (options_.epochs > kMostEpochs)
    return Refuse("epochs", "it is ", *options_.epochs, ", but must be at most ", kMostEpochs);
  return options_.steps && options_.epochs ? Invalid("steps and epochs exclude each other; give only one")
                                           : absl::OkStatus();
}

absl::Status TrainingJob::CheckSetsAgree() const {
  const bool trains = options_.steps.value_or(options_.epochs.value_or(1)) > 0;
  if (trains && train_->batches().per_epoch() == 0) {
    return Refuse("data.batch", "data.train has only ", train_->batches().samples, " samples, so a batch of ",
                  options_.data.batch, " is never full; lower it, or set drop_last to false");
  }
  const std::pair<const char*, bool> for_evaluation[] = {
      {"eval_every", options_.eval_every.has_value()},
      {"early_stopping", options_.early_stopping.has_value()},
      {"checkpoint.best", !options_.checkpoint.best.empty()},
      {"data.eval_samples", options_.data.eval_samples.has_value()}};
  for (const auto& [key, given] : for_evaluation) {
    if (given && !eval_) return Refuse(key, "the job has no data.eval");
  }
  if (options_.early_stopping && options_.steps && !options_.eval_every)
    return Refuse("early_stopping", "the job evaluates only at its end; set eval_every");
  if (!eval_) return absl::OkStatus();
  if (eval_->synthetic() != train_->synthetic())
    return Refuse("data.eval", "synthetic and real data cannot be mixed in one job");
  if ((eval_->photos() == nullptr) != (train_->photos() == nullptr))
    return Refuse("data.eval", "photographs and other data cannot be mixed in one job");
  if (!std::ranges::equal(eval_->columns() | std::views::keys, train_->columns() | std::views::keys))
    return Refuse("data.eval", "it has the columns ", ListNames(eval_->columns()), ", but data.train has ",
                  ListNames(train_->columns()));
  for (const auto& [name, type] : train_->columns()) {
    const auto text = [](const ColumnType& of) {
      return absl::StrCat(NameOf(of.dtype), ToString(WithRows(1, of.shape)));
    };
    if (const ColumnType& own = eval_->columns().at(name); own != type)
      return Refuse("data.eval", "one sample of \"", name, "\" is ", text(own), " here, but ", text(type),
                    " in data.train",
                    eval_->columns().contains("position") ? "; give both one `length`" : "");
  }
  if (train_->photos() == nullptr) return absl::OkStatus();
  const std::vector<std::string>& classes = train_->photos()->images().classes();
  const std::vector<std::string>& own = eval_->photos()->images().classes();
  if (classes.empty() || own.empty() || classes == own) return absl::OkStatus();
  return Refuse("data.eval",
                "its classes are not those of data.train, so its labels would mean others; give ImageFolder "
                "their names");
}

void TrainingJob::SetUses(const std::map<std::string, ColumnUse>& uses) {
  train_->set_uses(uses);
  if (eval_) eval_->set_uses(uses);
}

absl::Status TrainingJob::LoadData(const Cluster& cluster) {
  StockSource::Needs needs{.seed = spec().seed, .local_ranks = RanksSharingCores(cluster)};
  absl::Status status = train_->Load(needs);
  needs.numbers_classes = train_->photos() != nullptr && train_->photos()->images().classes().empty();
  if (status.ok() && eval_) status = eval_->Load(needs);
  RETURN_IF_ERROR(cluster.Agree(status));
  return CheckRanksAgree(*this, cluster);
}

int64_t TrainingJob::steps() const {
  return options_.steps.value_or(options_.epochs.value_or(1) * train_->batches().per_epoch());
}

std::vector<std::string> TrainingJob::TrainingEntries() const {
  std::vector<std::string> names;
  for (const EntrySpec* entry : spec().entries()) {
    if (entry->trains()) names.push_back(entry->name);
  }
  return names;
}

bool TrainingJob::EvaluatesAfter(int64_t step) const {
  if (!eval_ || step == 0) return false;
  if (options_.eval_every) return step % *options_.eval_every == 0;
  return options_.epochs && step % train_->batches().per_epoch() == 0;
}

std::vector<std::string> TrainingJob::DataNotices() const {
  std::vector<std::string> notices = notices_;
  for (const Dataset* data : {&*train_, eval_ ? &*eval_ : nullptr}) {
    if (data == nullptr || data->synthetic()) continue;
    for (const std::string& line : data->source()->notices())
      notices.push_back(absl::StrCat(data == &*train_ ? "data.train: " : "data.eval: ", line));
    if (data->photos() == nullptr) continue;
    const std::string ignored = data->photos()->images().DescribeIgnored();
    if (!ignored.empty()) notices.push_back("note: " + ignored);
  }
  // Both may be one folder.
  notices.erase(std::ranges::unique(notices).begin(), notices.end());
  return notices;
}

int64_t TrainingJob::DeclaredRows() const {
  const Batches& batches = train_->batches();
  const int64_t rows = std::min(batches.batch, batches.samples);
  // Micro-batches must divide the job's batch, and need not divide a set that is smaller than that.
  const int parts = std::max(spec().parallel.micro_batches.value_or(1), 1);
  if (rows % parts == 0) return rows;
  return batches.batch % parts == 0 ? RoundUp(rows, parts) : batches.batch;
}

JobBuilder TrainingJob::Builder(bool whole_run) const {
  JobBuilder builder = builder_;
  JobSpec& job = JobSpecOf(builder);
  job.saves_weights = true;
  job.saves_checkpoints = saves_checkpoints();
  const Batches& batches = train_->batches();
  const int64_t rows = DeclaredRows();
  const auto skips = [](const Dataset& data) {
    return data.photos() != nullptr && data.photos()->skips_unreadable();
  };
  const bool shows_targets = skips(*train_) || (eval_ && skips(*eval_));
  const auto feed = [&](EntrySpec& entry) {
    if (!entry.trains()) return;
    entry.model = train_->Feeding(NamingLoss(entry.model, entry.training.loss));
    if (shows_targets && entry.name.empty()) entry.model = ShowingTargets(entry.model);
    entry.training.loss = kLoss;
    entry.training.reports_norm |= whole_run;
    entry.training.reports_squares = whole_run && MayHaveLostGradients();
    std::ranges::move(train_->Inputs(rows), std::back_inserter(entry.inputs));
    // Only an epoch's last batch can be short.
    if (!batches.drop_last && batches.samples % rows != 0)
      entry.prepared.push_back({Mode::kTrain, batches.samples % rows, entry.name});
  };
  feed(job);
  std::ranges::for_each(job.further, feed);
  if (!whole_run || !eval_) return builder;
  const auto prepare = [&](EntrySpec& entry) {
    const Batches& eval = eval_->batches();
    for (const int64_t size : std::set{eval.Size(0), eval.Size(eval.per_epoch() - 1)})
      entry.prepared.push_back({Mode::kEvaluate, size, entry.name});
  };
  prepare(job);
  if (!averages()) return builder;
  prepare(job.further.emplace_back(EntrySpec{.name = kAverageEntry,
                                             .model = job.model,
                                             .inputs = train_->Inputs(eval_->batches().Size(0)),
                                             .from_average = true}));
  return builder;
}

absl::Status TrainingJob::Locate(const absl::Status& status) const {
  const Batches& batches = train_->batches();
  const int64_t last = batches.samples % batches.batch;
  if (batches.drop_last || last == 0 || CauseOf(status) != Cause{Cause::Kind::kLoneValue, last})
    return status;
  return Refuse("data.drop_last", "an epoch's last batch has ", last, " of the ", batches.samples,
                " samples, which is too few; drop it. ", status.message());
}

absl::StatusOr<Program> TrainingJob::Compile(const JobBuilder& builder, const Cluster& cluster) const {
  absl::StatusOr<Program> program = builder.Compile(cluster);
  if (!program.ok()) return Locate(program.status());
  return program;
}

}  // namespace sluice
