#include "job/train/loop.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/nn/figures.h"
#include "job/train/data_wait.h"
#include "job/train/divergence.h"
#include "job/train/evaluation.h"
#include "job/train/idle_parameters.h"
#include "job/train/interruption.h"
#include "job/train/report.h"
#include "job/train/save_clock.h"
#include "job/train/saved_model.h"
#include "job/train/skipped_images.h"
#include "job/train/step_row.h"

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
class Loop {
 public:
  Loop(const RunContext& run, Program program)
      : run_(run),
        job_(run.job),
        leads_(run.cluster.rank() == 0),
        step_(run.done),
        finished_step_(run.done),
        checkpoint_step_(run.done),
        newest_checkpoint_(run.checkpoint),
        end_(run.end),
        entries_(job_.TrainingEntries()),
        throughput_(job_, program),
        idle_(program),
        leaderboard_(run.leaderboard),
        progress_(run.done, job_.steps(), job_.train().synthetic() ? 0 : job_.train().batches().per_epoch(),
                  RemedyForWaiting(job_.train())),
        skipped_(job_.steps(), [this](const std::string& line) { Say(line); }),
        interruption_(run.cluster),
        program_(std::move(program)) {}

  absl::StatusOr<RunEnd> Run() {
    absl::Status status = TrainAndSave();
    if (absl::IsCancelled(status)) status = SaveAfterBadData();
    if (!status.ok()) {
      run_.cluster.Fail(status);
      program_.reset();
      return Reworded(status, status.message(), MentionCheckpoint());
    }
    if (!watch_.diverged()) return RunEnd{*std::move(program_), signal_};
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
    for (const std::string& notice : job_.DataNotices()) Say(notice);
    for (const std::string& notice : program_->notices()) Say(notice);
    run_.time.Charge(TimeAccount::kSetUp);
    clock_ = {};
    RETURN_IF_ERROR(RunSteps());
    RETURN_IF_ERROR(Settle());
    seconds_ = clock_.seconds();
    bool finished = false;
    if (step_ == end_) {
      ASSIGN_OR_RETURN(finished, Conclude());
    }
    ASSIGN_OR_RETURN(const int signal, interruption_.Finish());
    if (finished) return absl::OkStatus();
    signal_ = signal;
    RETURN_IF_ERROR(Save());
    RETURN_IF_ERROR(Settle());
    if (watch_.diverged()) return absl::OkStatus();
    RETURN_IF_ERROR(SaveTrace());
    SumUp(absl::StrCat("interrupted after step ", step_, "; ", DescribeLoss(), MentionCheckpoint(),
                       job_.saves_checkpoints() ? "; continue with --resume"
                                                : "; no checkpoint was saved, since checkpoint.keep is 0"));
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
    if (job_.saves_checkpoints() && data.reads_files())
      request.withdrawn = [this](const absl::Status& cause) { bad_data_ = cause; };
    return request;
  }

  // Whether the next step may begin. Saves first, if rank 0's clock says so.
  absl::StatusOr<bool> PassGate() {
    const bool by_clock = job_.saves_checkpoints() && !job_.options().checkpoint.every;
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
    const int64_t every = job_.options().checkpoint.every.value_or(0);
    while (step_ < end_) {
      if (every > 0 && step_ % every == 0) RETURN_IF_ERROR(Save());
      // After the save, so a resumed run always repeats the evaluation at its checkpoint.
      if (job_.EvaluatesAfter(step_)) {
        ASSIGN_OR_RETURN(const bool evaluated, Evaluate());
        if (evaluated) Say(absl::StrCat("after step ", step_, ": ", summary_));
        if (end_ == step_) break;
      }
      ASSIGN_OR_RETURN(const bool goes_on, PassGate());
      if (!goes_on) break;
      RETURN_IF_ERROR(SubmitStep(++step_));
    }
    return absl::OkStatus();
  }

  absl::Status SubmitStep(int64_t step) {
    StepRequest request = RequestOf(job_.train(), step - 1);
    const DataWait wait(request);
    for (const std::string& entry : entries_) {
      request.entry = entry;
      request.consume = [this, &entry, step, rows = request.batch, wait](const Tensors& outputs) {
        if (entry.empty()) {
          finished_step_ = step;
          watch_.See(step, outputs);
          if (watch_.diverged()) interruption_.Request();
        }
        return leads_ ? RecordStep(entry, step, rows, wait, outputs) : absl::OkStatus();
      };
      RETURN_IF_ERROR(program_->Submit(request));
      // Half a step cannot be taken back.
      request.withdrawn = nullptr;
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
    if (end_ < job_.steps()) {
      Say(leaderboard_.DescribeStop());
    } else if (job_.eval()) {
      ASSIGN_OR_RETURN(const bool evaluated, Evaluate());
      if (!evaluated) return false;
    }
    if (!summary_.empty()) summary = summary_;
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
    if (const std::string warning = idle_.Warning(); !warning.empty()) Say(warning);
    Say(results);
  }

  // Starts to save a checkpoint, if there is anything new and sound to save.
  absl::Status Save(bool even_if_off = false) {
    if (!job_.saves_checkpoints() && !even_if_off) return absl::OkStatus();
    RETURN_IF_ERROR(Settle());
    if (step_ == checkpoint_step_ || watch_.diverged()) return absl::OkStatus();
    // No checkpoint may survive a power cut that its rows do not.
    if (leads_) RETURN_IF_ERROR(run_.folder.metrics().Sync());
    SaveOptions options{.keep = std::max(job_.options().checkpoint.keep, 1), .notes = run_.notes};
    if (leads_) options.check_folder = run_.folder.metrics().Ownership();
    options.drop_if_not_finite = true;
    options.saved = [this, saving = Stopwatch()](const std::string& path) {
      run_.Log("saved " + path);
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
    bool sound = true;
    // The model comes last, since it shows that the run has finished.
    if (job_.averages()) {
      ASSIGN_OR_RETURN(sound, SaveModel(run_, *program_,
                                        {.path = run_.folder.average_model_path(),
                                         .set = WeightSet::kAverage,
                                         .must_be_sound = step_ > 0}));
    }
    if (sound) {
      ASSIGN_OR_RETURN(
          sound, SaveModel(run_, *program_, {.path = run_.folder.model_path(), .must_be_sound = step_ > 0}));
    }
    if (!sound) watch_.SeeBrokenWeights(step_);
    if (sound && leads_) RETURN_IF_ERROR(job_.ConvertModel(run_.folder));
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

  absl::Status RecordStep(const std::string& entry, int64_t step, int64_t rows, const DataWait& wait,
                          const Tensors& outputs) {
    if (entry.empty()) {
      const double loss = outputs.at(kLoss).At(0);
      if (!std::isfinite(loss) && std::isfinite(last_loss_))
        Say(absl::StrCat("warning: the loss is ", loss, " at step ", step,
                         "; is the learning rate too high?"));
      last_loss_ = loss;
      idle_.See(outputs);
      last_rate_ = outputs.at(std::string(kLearningRateOutput)).At(0);
      row_ = JsonLine().Add("step", step);
    }
    AddOutputs(entry, outputs, row_);
    if (outputs.contains(kTargetsSeen)) {
      ASSIGN_OR_RETURN(const int64_t skipped, skipped_.See(job_.train(), step - 1, outputs.at(kTargetsSeen)));
      row_.Add("skipped", skipped);
    }
    if (entry != entries_.back()) return absl::OkStatus();
    run_.time.ChargeStep(rows, wait);
    const double milliseconds = step_clock_.LapMilliseconds();
    progress_.Step(step, rows, last_loss_, last_rate_, milliseconds, wait.WithinLast(milliseconds));
    throughput_.AddTo(row_, rows, milliseconds);
    return run_.folder.Record(row_.Finish());
  }

  // False if it was cut short.
  absl::StatusOr<bool> Evaluate() {
    const Evaluation empty(job_.SumsLossParts());
    evaluations_ = {{"", empty}};
    if (job_.averages()) evaluations_.emplace(kAverageEntry, empty);
    skipped_in_evaluation_.reset();
    for (auto& [entry, evaluation] : evaluations_) {
      for (int64_t batch = 0; batch < job_.eval()->batches().per_epoch(); ++batch) {
        ASSIGN_OR_RETURN(const bool goes_on, PassGate());
        if (!goes_on) return false;
        RETURN_IF_ERROR(SubmitEvaluation(entry, batch, evaluation));
      }
    }
    RETURN_IF_ERROR(program_->Wait());
    if (saving_step_) run_.time.Charge(TimeAccount::kSaving);  // That waited for the checkpoint too.
    bad_data_ = run_.cluster.Agree(nothing_readable_);
    RETURN_IF_ERROR(run_.cluster.status());
    if (!bad_data_.ok()) return absl::CancelledError();
    const Figures figures = SumUpEvaluations();
    if (leaderboard_.needed()) RETURN_IF_ERROR(Rank(figures));
    if (leads_) RETURN_IF_ERROR(RecordEvaluation(figures));
    step_clock_ = {};
    return true;
  }

  absl::Status SubmitEvaluation(const std::string& entry, int64_t batch, Evaluation& evaluation) {
    StepRequest request = RequestOf(*job_.eval(), batch);
    request.entry = entry;
    request.consume = [this, &evaluation, counts = leads_ && entry.empty(), batch,
                       rows = request.batch](const Tensors& outputs) {
      run_.time.Charge(TimeAccount::kEvaluation);
      evaluation.Add(rows, outputs);
      if (!counts || !outputs.contains(kTargetsSeen)) return absl::OkStatus();
      const absl::StatusOr<int64_t> skipped = skipped_.See(*job_.eval(), batch, outputs.at(kTargetsSeen));
      skipped_in_evaluation_ = skipped_in_evaluation_.value_or(0) + skipped.value_or(0);
      nothing_readable_.Update(skipped.status());
      return absl::OkStatus();
    };
    return program_->Submit(std::move(request));
  }

  Figures SumUpEvaluations() {
    Figures all;
    summary_.clear();
    for (const auto& [entry, evaluation] : evaluations_) {
      for (const auto& [name, value] : evaluation.figures())
        all.emplace_back(entry.empty() ? name : absl::StrCat(entry, "_", name), value);
      absl::StrAppend(&summary_, entry.empty() ? "" : "; with the average, ", evaluation.Summary());
    }
    return all;
  }

  absl::Status RecordEvaluation(const Figures& figures) {
    JsonLine row;
    row.Add("step", step_);
    for (const auto& [name, value] : figures) row.Add(name, value);
    row.Add("count", evaluations_.at("").count());
    if (skipped_in_evaluation_) row.Add("skipped", *skipped_in_evaluation_);
    return run_.folder.Record(row.Finish());
  }

  // Saves the model if it is the best so far, and ends the run if that is too long ago.
  absl::Status Rank(const Figures& figures) {
    const std::optional<Metadata> record = leads_ ? leaderboard_.See(step_, figures) : std::nullopt;
    ASSIGN_OR_RETURN(const bool saves, LeaderSays(run_.cluster, record.has_value()));
    if (saves) {
      RETURN_IF_ERROR(
          SaveModel(run_, *program_,
                    {run_.folder.best_model_path(), leaderboard_.weight_set(), record.value_or(Metadata())})
              .status());
      run_.time.Charge(TimeAccount::kSaving);
    }
    ASSIGN_OR_RETURN(const bool stops, LeaderSays(run_.cluster, leaderboard_.stops()));
    if (stops) end_ = step_;
    return absl::OkStatus();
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
      ASSIGN_OR_RETURN(const std::string cause, FindCause(*program_, job_, suspect - 1, suspect));
      return absl::StrCat("with the weights as they are now, ", cause);
    }
    if (checkpoint_step_ > 0) {
      ASSIGN_OR_RETURN(const std::optional<Checkpoint> checkpoint,
                       program_->Restore(run_.folder.checkpoints_path()));
      if (checkpoint) return FindCause(*program_, job_, checkpoint->step, suspect);
    }
    program_.reset();
    ASSIGN_OR_RETURN(program_, job_.Compile(job_.Builder(/*whole_run=*/true), run_.cluster));
    RETURN_IF_ERROR(job_.LoadWeights(*program_, run_.cluster));
    return FindCause(*program_, job_, 0, suspect);
  }

  // Only rank 0 hears of new ones.
  std::string MentionCheckpoint() const {
    return leads_ && !newest_checkpoint_.empty() ? "; newest checkpoint: " + newest_checkpoint_ : "";
  }

  void Say(const std::string& line) {
    if (!leads_) return;
    run_.Log(line);
    progress_.Say(line);
  }

  const RunContext& run_;
  const TrainingJob& job_;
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
  int64_t end_;  // The last step, which early stopping may bring forward.
  std::vector<std::string> entries_;
  Throughput throughput_;
  IdleParameters idle_;
  Leaderboard& leaderboard_;
  Progress progress_;
  SkippedImages skipped_;
  Stopwatch step_clock_;
  double seconds_ = 0;
  double last_loss_ = 0;
  double last_rate_ = 0;
  JsonLine row_;                                   // Of the step whose entries are ending.
  std::map<std::string, Evaluation> evaluations_;  // By entry.
  std::optional<int64_t> skipped_in_evaluation_;
  std::string summary_;
  int signal_ = 0;
  DivergenceWatch watch_;
  Interruption interruption_;
  std::optional<Program> program_;
};

}  // namespace

void RunContext::Log(std::string_view line) const { LOG_IF(INFO, logs) << line; }

absl::StatusOr<RunEnd> RunLoop(const RunContext& run, Program program) {
  return Loop(run, std::move(program)).Run();
}

}  // namespace sluice
