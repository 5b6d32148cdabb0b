// `sluice run`: the training loop, evaluation, and what they leave behind.
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/status.h"
#include "glog/logging.h"
#include "job/train/commands.h"
#include "job/train/job_setup.h"
#include "job/train/report.h"
#include "job/train/run_folder.h"

namespace sluice {
namespace {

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

  std::string Row(int64_t step) const {
    JsonLine row;
    row.Add("step", step).Add("eval_loss", loss_ / count_);
    if (correct_) row.Add("accuracy", *correct_ / count_);
    return row.Add("count", static_cast<int64_t>(count_)).Finish();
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
};

// The runtime's threads call back into this, so its program is the last member: it stops first.
class Trainer {
 public:
  Trainer(const JobSetup& setup, RunFolder& folder, bool leads, Program program)
      : setup_(setup),
        folder_(folder),
        leads_(leads),
        progress_(setup.steps()),
        program_(std::move(program)) {}

  absl::Status Run(bool trace) {
    for (const std::string& notice : program_.notices()) Say(notice);
    const Stopwatch whole_run;
    for (int64_t step = 1; step <= setup_.steps(); ++step) {
      StepRequest request = setup_.train().Request(step - 1);
      request.consume = [this, step, rows = request.batch](const Tensors& outputs) {
        return leads_ ? RecordStep(step, rows, outputs) : absl::OkStatus();
      };
      RETURN_IF_ERROR(program_.Submit(std::move(request)));
      if (EvaluatesAfter(step)) {
        ASSIGN_OR_RETURN(const std::string summary, Evaluate(step));
        Say(absl::StrCat("after step ", step, ": ", summary));
      }
    }
    RETURN_IF_ERROR(program_.Wait());
    const double seconds = whole_run.seconds();

    // Before the last evaluation, whose failure must not cost the weights.
    ASSIGN_OR_RETURN(const Tensors weights, program_.Weights(/*only_rank=*/0));
    if (leads_) RETURN_IF_ERROR(folder_.SaveModel(setup_.model().AsSaved(weights)));
    std::string summary = setup_.steps() > 0 ? absl::StrFormat("last loss %.4f", last_loss_) : "no loss yet";
    if (setup_.eval()) {
      ASSIGN_OR_RETURN(summary, Evaluate(setup_.steps()));
    }
    if (trace) {
      ASSIGN_OR_RETURN(const std::string json, program_.Trace());
      if (leads_) RETURN_IF_ERROR(folder_.SaveTrace(json));
    }
    Say(absl::StrCat("trained ", Plural(setup_.steps(), "step"), " in ", FormatSeconds(seconds), ": ",
                     summary));
    return absl::OkStatus();
  }

 private:
  // Apart from the evaluation at the end.
  bool EvaluatesAfter(int64_t step) const {
    const config::Job& job = setup_.file().job;
    if (!setup_.eval() || step == setup_.steps()) return false;
    if (job.has_eval_every()) return step % job.eval_every() == 0;
    return job.has_epochs() && step % setup_.train().batches().per_epoch() == 0;
  }

  absl::Status RecordStep(int64_t step, int64_t rows, const Tensors& outputs) {
    const double milliseconds = step_clock_.LapMilliseconds();
    const float loss = outputs.at(kLoss).values<float>()[0];
    if (!std::isfinite(loss) && std::isfinite(last_loss_)) {
      Say(absl::StrCat("warning: the loss is ", loss, " at step ", step, "; is the learning rate too high?"));
    }
    last_loss_ = loss;
    progress_.Step(step, rows, loss, milliseconds);
    JsonLine row;
    row.Add("step", step).Add("loss", loss);
    for (const char* name : {"lr", "loss_scale"}) {
      if (outputs.contains(name)) row.Add(name, outputs.at(name).values<float>()[0]);
    }
    return folder_.AppendMetrics(row.Add("step_ms", milliseconds).Finish());
  }

  absl::StatusOr<std::string> Evaluate(int64_t step) {
    const Dataset& data = *setup_.eval();
    evaluation_ = {};
    for (int64_t batch = 0; batch < data.batches().per_epoch(); ++batch) {
      StepRequest request = data.Request(batch);
      request.consume = [this, rows = request.batch](const Tensors& outputs) {
        evaluation_.Add(rows, outputs);
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(program_.Submit(std::move(request)));
    }
    RETURN_IF_ERROR(program_.Wait());
    if (leads_) RETURN_IF_ERROR(folder_.AppendMetrics(evaluation_.Row(step)));
    step_clock_ = {};
    return evaluation_.Summary();
  }

  void Say(const std::string& line) {
    if (!leads_) return;
    LOG(INFO) << line;
    progress_.Say(line);
  }

  const JobSetup& setup_;
  RunFolder& folder_;
  bool leads_;
  Progress progress_;
  Stopwatch step_clock_;
  double last_loss_ = 0;
  Evaluation evaluation_;
  Program program_;
};

absl::Status CheckFolder(const RunFolder& folder, const JobFile& file, bool overwrite) {
  if (!overwrite) return folder.CheckUnused();
  RETURN_IF_ERROR(file.places.Blame("model.onnx.path", folder.CheckSurvives(file.job.model().onnx().path())));
  return file.places.Blame("model.weights", folder.CheckSurvives(file.job.model().weights()));
}

}  // namespace

absl::Status RunJob(const JobOptions& options, const RunOptions& run, const Cluster& cluster) {
  const bool leads = cluster.rank() == 0;
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Load(options, cluster));
  RunFolder folder(run.folder.value_or(RunFolder::DefaultFor(options.path)));
  RETURN_IF_ERROR(cluster.Agree(leads ? CheckFolder(folder, setup.file(), run.overwrite) : absl::OkStatus()));
  ASSIGN_OR_RETURN(Program program,
                   setup.Compile(setup.Builder(/*with_evaluation=*/true).Trace(run.trace), cluster));

  // Only now, so that a job that is refused leaves nothing.
  config::Job filled = setup.file().job;
  filled.mutable_launch()->set_nproc_per_node(cluster.size());
  RETURN_IF_ERROR(cluster.Agree(leads ? folder.Create(ToYaml(filled), run.overwrite) : absl::OkStatus()));
  folder.StartLog(cluster.rank());
  const std::string intent = absl::StrCat("training ", options.path, " for ", Plural(setup.steps(), "step"),
                                          " on ", Plural(cluster.size(), "rank"), " of ", program.device(),
                                          "; results go to ", folder.path());
  LOG(INFO) << "rank " << cluster.rank() << ": " << intent;
  if (leads) Print(intent + "\n" + setup.model().DescribeTraining());

  Trainer trainer(setup, folder, leads, std::move(program));
  if (const absl::Status status = trainer.Run(run.trace); !status.ok()) {
    LOG(WARNING) << status.message();
    cluster.Fail(status);
    return status;
  }
  return cluster.Agree(absl::OkStatus());
}

}  // namespace sluice
