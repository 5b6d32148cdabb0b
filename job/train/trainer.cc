#include "job/train/trainer.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/status.h"
#include "glog/logging.h"
#include "job/train/data_wait.h"
#include "job/train/divergence.h"
#include "job/train/interruption.h"
#include "job/train/report.h"
#include "job/train/skipped_images.h"

namespace sluice {
namespace {

// To find where a NaN began, the steps since the last checkpoint are run again if that takes no longer.
constexpr double kReplaySeconds = 60;

// Sums over batches, so that the result does not depend on how the samples were cut.
class Evaluation {
 public:
  void Add(int64_t rows, const Tensors& outputs) {
    const bool classifies = outputs.contains(kCorrect);
    const double count = classifies ? outputs.at(kCount).At(0) : static_cast<double>(rows);
    count_ += count;
    loss_ += outputs.at(kLoss).At(0) * count;
    if (classifies) correct_ = correct_.value_or(0) + outputs.at(kCorrect).At(0);
  }

  void AddSkipped(int64_t samples) { skipped_ = skipped_.value_or(0) + samples; }

  std::string Row(int64_t step) const {
    JsonLine row;
    row.Add("step", step).Add("eval_loss", loss_ / count_);
    if (correct_) row.Add("accuracy", *correct_ / count_);
    row.Add("count", static_cast<int64_t>(count_));
    if (skipped_) row.Add("skipped", *skipped_);
    return row.Finish();
  }

  std::string Summary() const {
    if (count_ == 0) return "every evaluation target is ignored";
    std::string loss = absl::StrFormat("evaluation loss %.4f", loss_ / count_);
    if (!correct_) return loss;
    return absl::StrFormat("accuracy %.2f%% (%.0f of %.0f), %s", 100 * *correct_ / count_, *correct_, count_,
                           loss);
  }

 private:
  double count_ = 0;
  double loss_ = 0;
  std::optional<double> correct_;
  std::optional<int64_t> skipped_;
};

std::string RemedyForWaiting(const Dataset& data) {
  if (data.photos() == nullptr) return "";
  return absl::StrCat("data.threads is ", data.photos()->loader().threads(),
                      ", and more may help if cores are free");
}

// The runtime's threads call back into this, so its program is the last member: it stops first. What they
// write is read only after a Wait.
class Trainer {
 public:
  Trainer(const RunContext& run, Program program)
      : run_(run),
        setup_(run.setup),
        leads_(run.cluster.rank() == 0),
        step_(run.done),
        checkpoint_step_(run.done),
        newest_checkpoint_(run.checkpoint),
        progress_(run.done, setup_.steps(), RemedyForWaiting(setup_.train())),
        skipped_(setup_.steps(), [this](const std::string& line) { Say(line); }),
        interruption_(run.cluster),
        program_(std::move(program)) {}

  absl::Status Run() {
    if (const absl::Status status = TrainAndSave(); !status.ok()) {
      run_.cluster.Fail(status);
      program_.reset();
      return {status.code(), absl::StrCat(status.message(), MentionCheckpoint())};
    }
    if (!watch_.diverged()) return absl::OkStatus();
    Say(absl::StrCat("stopping, since ", watch_.symptom(), "; looking for the cause"));
    const absl::StatusOr<std::string> cause = Investigate();
    if (!cause.ok()) run_.cluster.Fail(cause.status());
    return absl::OutOfRangeError(absl::StrCat(
        "training diverged: ", watch_.symptom(), "; ",
        cause.ok() ? *cause : absl::StrCat("the search for the cause failed: ", cause.status().message()),
        MentionCheckpoint()));
  }

 private:
  absl::Status TrainAndSave() {
    for (const std::string& notice : setup_.DataNotices()) Say(notice);
    for (const std::string& notice : program_->notices()) Say(notice);
    run_.time.Charge(TimeAccount::kSetUp);
    const Stopwatch clock;
    RETURN_IF_ERROR(RunSteps());
    RETURN_IF_ERROR(Settle());
    seconds_ = clock.seconds();
    bool finished = false;
    if (step_ == setup_.steps()) {
      ASSIGN_OR_RETURN(finished, Conclude());
    }
    RETURN_IF_ERROR(interruption_.Finish(!finished));
    if (finished) return absl::OkStatus();
    RETURN_IF_ERROR(Save());
    RETURN_IF_ERROR(Settle());
    if (watch_.diverged()) return absl::OkStatus();
    RETURN_IF_ERROR(SaveTrace());
    SumUp(absl::StrCat("interrupted after step ", step_, "; ", DescribeLoss(), MentionCheckpoint(),
                       "; continue with --resume"));
    return absl::OkStatus();
  }

  absl::Status RunSteps() {
    const int64_t every = setup_.file().job.checkpoint().every();
    while (step_ < setup_.steps()) {
      if (every > 0 && step_ % every == 0) RETURN_IF_ERROR(Save());
      // After the save, so a resumed run always repeats the evaluation at its checkpoint.
      if (setup_.EvaluatesAfter(step_)) {
        ASSIGN_OR_RETURN(const bool evaluated, Evaluate());
        if (evaluated) Say(absl::StrCat("after step ", step_, ": ", evaluation_.Summary()));
      }
      if (!interruption_.Begin()) break;
      StepRequest request = setup_.train().Request(step_++);
      request.consume = [this, step = step_, rows = request.batch,
                         wait = DataWait(request)](const Tensors& outputs) {
        watch_.See(step, outputs);
        if (watch_.diverged()) interruption_.Request();
        return leads_ ? RecordStep(step, rows, wait, outputs) : absl::OkStatus();
      };
      RETURN_IF_ERROR(program_->Submit(std::move(request)));
    }
    return absl::OkStatus();
  }

  // What follows the last step. False if that was cut short.
  absl::StatusOr<bool> Conclude() {
    // A run with an earlier checkpoint would otherwise seem not to have finished.
    if (setup_.file().job.has_checkpoint() || run_.done > 0) RETURN_IF_ERROR(Save());
    RETURN_IF_ERROR(Settle());
    // Before the last evaluation, whose failure must not cost the weights.
    RETURN_IF_ERROR(SaveModel());
    if (watch_.diverged()) return false;
    std::string summary = step_ == run_.done && step_ > 0 ? "no steps were left" : DescribeLoss();
    if (setup_.eval()) {
      ASSIGN_OR_RETURN(const bool evaluated, Evaluate());
      if (!evaluated) return false;
      summary = evaluation_.Summary();
    }
    RETURN_IF_ERROR(SaveTrace());
    SumUp(absl::StrCat("trained ", Plural(step_ - run_.done, "step"), " in ", FormatSeconds(seconds_), ": ",
                       summary, skipped_.Summary()));
    return true;
  }

  std::string DescribeLoss() const {
    return step_ > run_.done ? absl::StrFormat("last loss %.4f", last_loss_) : "no loss yet";
  }

  // The results come last, where scripts look for them.
  void SumUp(const std::string& results) {
    Say(run_.time.Table());
    Say(results);
  }

  // Starts to save a checkpoint, if there is anything new and sound to save.
  absl::Status Save() {
    RETURN_IF_ERROR(Settle());
    if (step_ == checkpoint_step_ || watch_.diverged()) return absl::OkStatus();
    // No checkpoint may survive a power cut that its rows do not.
    if (leads_) RETURN_IF_ERROR(run_.folder.metrics().Sync());
    SaveOptions options{.keep = setup_.file().job.checkpoint().keep(), .notes = run_.notes};
    options.drop_if_not_finite = true;
    options.saved = [this](const std::string& path) {
      LOG(INFO) << "saved " << path;
      newest_checkpoint_ = path;
      saved_ = true;
    };
    saving_step_ = step_;
    RETURN_IF_ERROR(program_->Save(run_.folder.checkpoints_path(), options));
    run_.time.Charge(TimeAccount::kSaving);
    return absl::OkStatus();
  }

  // Waits for all steps, and learns what became of the last save.
  absl::Status Settle() {
    RETURN_IF_ERROR(program_->Wait());
    if (!saving_step_) return absl::OkStatus();
    const int64_t step = *std::exchange(saving_step_, std::nullopt);
    ASSIGN_OR_RETURN(const bool saved, LeaderSays(run_.cluster, std::exchange(saved_, false)));
    run_.time.Charge(TimeAccount::kSaving);
    if (saved) {
      checkpoint_step_ = step;
    } else {
      watch_.SeeBrokenWeights(step);
      interruption_.Request();
    }
    return absl::OkStatus();
  }

  absl::Status SaveModel() {
    if (watch_.diverged()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Tensors weights, program_->Weights(/*only_rank=*/0));
    ASSIGN_OR_RETURN(const bool finite, LeaderSays(run_.cluster, step_ == 0 || AreSound(weights, setup_)));
    if (!finite) watch_.SeeBrokenWeights(step_);
    if (finite && leads_) RETURN_IF_ERROR(run_.folder.SaveModel(setup_.model().AsSaved(weights)));
    run_.time.Charge(TimeAccount::kSaving);
    return absl::OkStatus();
  }

  absl::Status SaveTrace() {
    if (!run_.trace) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string json, program_->Trace());
    if (leads_) RETURN_IF_ERROR(run_.folder.SaveTrace(json));
    run_.time.Charge(TimeAccount::kSaving);
    return absl::OkStatus();
  }

  absl::Status RecordStep(int64_t step, int64_t rows, const DataWait& wait, const Tensors& outputs) {
    run_.time.ChargeStep(rows, wait);
    const double milliseconds = step_clock_.LapMilliseconds();
    const double waiting_ms = wait.WithinLast(milliseconds);
    const float loss = outputs.at(kLoss).values<float>()[0];
    if (!std::isfinite(loss) && std::isfinite(last_loss_)) {
      Say(absl::StrCat("warning: the loss is ", loss, " at step ", step, "; is the learning rate too high?"));
    }
    last_loss_ = loss;
    progress_.Step(step, rows, loss, milliseconds, waiting_ms);
    JsonLine row;
    row.Add("step", step).Add("loss", loss);
    for (const char* name : {"lr", "loss_scale"}) {
      if (outputs.contains(name)) row.Add(name, outputs.at(name).values<float>()[0]);
    }
    if (outputs.contains(kTargetsSeen)) {
      ASSIGN_OR_RETURN(const int64_t skipped,
                       skipped_.See(setup_.train(), step - 1, outputs.at(kTargetsSeen)));
      row.Add("skipped", skipped);
    }
    return run_.folder.Record(row.Add("step_ms", milliseconds).Finish());
  }

  // False if it was cut short.
  absl::StatusOr<bool> Evaluate() {
    const Dataset& data = *setup_.eval();
    evaluation_ = {};
    for (int64_t batch = 0; batch < data.batches().per_epoch(); ++batch) {
      if (!interruption_.Begin()) return false;
      StepRequest request = data.Request(batch);
      request.consume = [this, &data, batch, rows = request.batch](const Tensors& outputs) -> absl::Status {
        run_.time.Charge(TimeAccount::kEvaluation);
        evaluation_.Add(rows, outputs);
        if (!leads_ || !outputs.contains(kTargetsSeen)) return absl::OkStatus();
        ASSIGN_OR_RETURN(const int64_t skipped, skipped_.See(data, batch, outputs.at(kTargetsSeen)));
        evaluation_.AddSkipped(skipped);
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(program_->Submit(std::move(request)));
    }
    RETURN_IF_ERROR(program_->Wait());
    if (saving_step_) run_.time.Charge(TimeAccount::kSaving);  // That waited for the checkpoint too.
    if (leads_) RETURN_IF_ERROR(run_.folder.Record(evaluation_.Row(step_)));
    step_clock_ = {};
    return true;
  }

  // By now the weights are spoilt and would get the blame, so this goes back to sound ones if it can.
  absl::StatusOr<std::string> Investigate() {
    const int64_t suspect = watch_.suspect();
    const double replay_seconds = seconds_ * static_cast<double>(suspect - checkpoint_step_) /
                                  static_cast<double>(std::max<int64_t>(step_ - run_.done, 1));
    ASSIGN_OR_RETURN(const bool replays,
                     LeaderSays(run_.cluster, watch_.weights_are_spoilt() && checkpoint_step_ < suspect &&
                                                  replay_seconds < kReplaySeconds));
    if (!replays) {
      ASSIGN_OR_RETURN(const std::string cause, FindCause(*program_, setup_.train(), suspect - 1, suspect));
      return absl::StrCat("with the weights as they are now, ", cause);
    }
    if (checkpoint_step_ > 0) {
      ASSIGN_OR_RETURN(const std::optional<Checkpoint> checkpoint,
                       program_->Restore(run_.folder.checkpoints_path()));
      if (checkpoint) return FindCause(*program_, setup_.train(), checkpoint->step, suspect);
    }
    program_.reset();
    ASSIGN_OR_RETURN(program_, setup_.Compile(setup_.Builder(/*with_evaluation=*/true), run_.cluster));
    RETURN_IF_ERROR(setup_.LoadWeights(*program_, run_.cluster));
    return FindCause(*program_, setup_.train(), 0, suspect);
  }

  // Only rank 0 hears of new ones.
  std::string MentionCheckpoint() const {
    return leads_ && !newest_checkpoint_.empty() ? "; newest checkpoint: " + newest_checkpoint_ : "";
  }

  void Say(const std::string& line) {
    if (!leads_) return;
    LOG(INFO) << line;
    progress_.Say(line);
  }

  const RunContext& run_;
  const JobSetup& setup_;
  bool leads_;
  int64_t step_;  // The last that was begun.
  int64_t checkpoint_step_;
  std::optional<int64_t> saving_step_;
  bool saved_ = false;
  std::string newest_checkpoint_;
  Progress progress_;
  SkippedImages skipped_;
  Stopwatch step_clock_;
  double seconds_ = 0;
  double last_loss_ = 0;
  Evaluation evaluation_;
  DivergenceWatch watch_;
  Interruption interruption_;
  std::optional<Program> program_;
};

}  // namespace

absl::Status Train(const RunContext& run, Program program) { return Trainer(run, std::move(program)).Run(); }

}  // namespace sluice
