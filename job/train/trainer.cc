#include "job/train/trainer.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/train/data_wait.h"
#include "job/train/divergence.h"
#include "job/train/evaluation.h"
#include "job/train/interruption.h"
#include "job/train/report.h"
#include "job/train/save_clock.h"
#include "job/train/saved_model.h"
#include "job/train/skipped_images.h"

namespace sluice {
namespace {

// To find where a NaN began, the steps since the last checkpoint are run again if that takes no longer.
constexpr double kReplaySeconds = 60;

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
        finished_step_(run.done),
        checkpoint_step_(run.done),
        newest_checkpoint_(run.checkpoint),
        progress_(run.done, setup_.steps(), RemedyForWaiting(setup_.train())),
        skipped_(setup_.steps(), [this](const std::string& line) { Say(line); }),
        interruption_(run.cluster),
        program_(std::move(program)) {}

  absl::Status Run() {
    absl::Status status = TrainAndSave();
    if (absl::IsCancelled(status)) status = SaveAfterBadData();
    if (!status.ok()) {
      run_.cluster.Fail(status);
      program_.reset();
      return Reworded(status, status.message(), MentionCheckpoint());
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
    clock_ = {};
    RETURN_IF_ERROR(RunSteps());
    RETURN_IF_ERROR(Settle());
    seconds_ = clock_.seconds();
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
                       setup_.saves_checkpoints() ? "; continue with --resume"
                                                  : "; nothing was saved, since checkpoint.keep is 0"));
    return absl::OkStatus();
  }

  // No rank has run the step that met the data, and all know it. Returns what was wrong.
  absl::Status SaveAfterBadData() {
    if (const absl::Status status = program_->Wait(); !absl::IsCancelled(status)) RETURN_IF_ERROR(status);
    step_ = finished_step_;
    RETURN_IF_ERROR(Save());
    RETURN_IF_ERROR(Settle());
    // The failure that follows would end a rank that has not got this far.
    return run_.cluster.Agree(bad_data_);
  }

  StepRequest RequestOf(const Dataset& data, int64_t step) {
    StepRequest request = data.Request(step);
    if (setup_.saves_checkpoints() && data.reads_files())
      request.withdrawn = [this](const absl::Status& cause) { bad_data_ = cause; };
    return request;
  }

  // Whether the next step may begin. Saves first, if rank 0's clock says so.
  absl::StatusOr<bool> PassGate() {
    const bool by_clock = setup_.saves_checkpoints() && !setup_.file().job.checkpoint().has_every();
    if (leads_ && by_clock && clock_.seconds() >= next_save_seconds_) {
      // Sooner if this one is published. If it is dropped, the next learns of that.
      PlanNextSave(/*save_seconds=*/HUGE_VAL);
      interruption_.RequestPause();
    }
    Interruption::Verdict verdict{};
    while ((verdict = interruption_.Begin()) == Interruption::Verdict::kPause) {
      RETURN_IF_ERROR(Save());
      if (!saving_step_) PlanNextSave(/*save_seconds=*/0);
    }
    return verdict == Interruption::Verdict::kGo;
  }

  void PlanNextSave(double save_seconds) {
    const double now = clock_.seconds();
    next_save_seconds_ = now + SecondsBetweenSaves(now, save_seconds);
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
      ASSIGN_OR_RETURN(const bool goes_on, PassGate());
      if (!goes_on) break;
      StepRequest request = RequestOf(setup_.train(), step_++);
      request.consume = [this, step = step_, rows = request.batch,
                         wait = DataWait(request)](const Tensors& outputs) {
        finished_step_ = step;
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
    watch_.SeeEnd(step_);
    // A run with an earlier checkpoint would otherwise seem not to have finished.
    RETURN_IF_ERROR(Save(/*even_if_off=*/run_.done > 0));
    RETURN_IF_ERROR(Settle());
    // Before the last evaluation, whose failure must not cost the weights.
    RETURN_IF_ERROR(WriteModel());
    if (watch_.diverged()) return false;
    std::string summary = step_ == run_.done && step_ > 0 ? "no steps were left" : DescribeLoss();
    if (setup_.eval()) {
      ASSIGN_OR_RETURN(const bool evaluated, Evaluate());
      if (!evaluated) return false;
      summary = evaluation_.Summary();
    }
    RETURN_IF_ERROR(SaveTrace());
    SumUp(absl::StrCat("trained ", Plural(step_ - run_.done, "step"), " in ", FormatSeconds(seconds_), ": ",
                       summary, skipped_.Summary(), DescribeSkippedSteps()));
    return true;
  }

  std::string DescribeSkippedSteps() const {
    const int64_t skipped = step_ - watch_.updates().value_or(step_);
    return skipped > 0 ? absl::StrCat("; f16 skipped ", skipped, " of the run's ", step_, " steps") : "";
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
  absl::Status Save(bool even_if_off = false) {
    if (!setup_.saves_checkpoints() && !even_if_off) return absl::OkStatus();
    RETURN_IF_ERROR(Settle());
    if (step_ == checkpoint_step_ || watch_.diverged()) return absl::OkStatus();
    // No checkpoint may survive a power cut that its rows do not.
    if (leads_) RETURN_IF_ERROR(run_.folder.metrics().Sync());
    SaveOptions options{.keep = std::max(setup_.file().job.checkpoint().keep(), 1), .notes = run_.notes};
    if (leads_) options.check_folder = run_.folder.metrics().Ownership();
    options.drop_if_not_finite = true;
    options.saved = [this, saving = Stopwatch()](const std::string& path) {
      LOG(INFO) << "saved " << path;
      newest_checkpoint_ = path;
      saved_ = true;
      PlanNextSave(saving.seconds());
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

  absl::Status WriteModel() {
    if (watch_.diverged()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool sound, SaveModel(run_, *program_, /*must_be_sound=*/step_ > 0));
    if (!sound) watch_.SeeBrokenWeights(step_);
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
      ASSIGN_OR_RETURN(const bool goes_on, PassGate());
      if (!goes_on) return false;
      StepRequest request = RequestOf(data, batch);
      request.consume = [this, &data, batch, rows = request.batch](const Tensors& outputs) -> absl::Status {
        run_.time.Charge(TimeAccount::kEvaluation);
        evaluation_.Add(rows, outputs);
        if (!leads_ || !outputs.contains(kTargetsSeen)) return absl::OkStatus();
        const absl::StatusOr<int64_t> skipped = skipped_.See(data, batch, outputs.at(kTargetsSeen));
        evaluation_.AddSkipped(skipped.value_or(0));
        nothing_readable_.Update(skipped.status());
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(program_->Submit(std::move(request)));
    }
    RETURN_IF_ERROR(program_->Wait());
    if (saving_step_) run_.time.Charge(TimeAccount::kSaving);  // That waited for the checkpoint too.
    bad_data_ = run_.cluster.Agree(nothing_readable_);
    RETURN_IF_ERROR(run_.cluster.status());
    if (!bad_data_.ok()) return absl::CancelledError();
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
  int64_t finished_step_;
  int64_t checkpoint_step_;
  Stopwatch clock_;
  std::atomic<double> next_save_seconds_ = SecondsBetweenSaves(0, 0);  // By that clock, on rank 0.
  absl::Status bad_data_;
  absl::Status nothing_readable_;  // In an evaluation, on rank 0.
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
