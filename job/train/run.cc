#include "job/train/run.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/control/launch_variables.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/runner.h"
#include "job/train/interruption.h"
#include "job/train/job_changes.h"
#include "job/train/layout_note.h"
#include "job/train/report.h"
#include "job/train/saved_model.h"
#include "job/train/step_row.h"

namespace sluice {
namespace {

// Only rank 0 touches the folder. Nothing has run yet, so the folder that was asked for is at fault.
absl::Status OnLeader(const Cluster& cluster, absl::FunctionRef<absl::Status()> work) {
  const absl::Status status = cluster.rank() == 0 ? work() : absl::OkStatus();
  return cluster.Agree(status.ok() ? status : Invalid(status.message()));
}

void Say(const Cluster& cluster, const std::string& line) {
  if (cluster.rank() == 0) Print(line + "\n");
}

// Those of all ranks, since a restart may have lost rank 0's node, and with it that node's launcher.
absl::StatusOr<std::set<std::string>> GatherLaunches(const Cluster& cluster,
                                                     const std::vector<std::string>& own) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(absl::StrJoin(own, "\n")));
  std::set<std::string> launches;
  for (const std::string& names : all) launches.merge(std::set<std::string>(absl::StrSplit(names, '\n')));
  launches.erase("");
  return launches;
}

absl::StatusOr<std::vector<std::string>> ChangesSinceLastStart(const RunContext& run) {
  ASSIGN_OR_RETURN(const Notes before, run.job.KeysOfLastStart(run.folder));
  if (before.empty()) return std::vector<std::string>();
  return ChangesSince(run.job, run.notes, Lasting(before), run.folder.job_path());
}

bool EvaluatesAgain(const RunContext& run) {
  return run.job.EvaluatesAfter(run.done) || (run.job.eval() && run.done == run.job.steps());
}

// Leaves `run.checkpoint` empty if there is none. Only a user who `asked` for it goes on with changed
// samples.
absl::Status Restore(RunContext& run, Program& program, bool asked) {
  const TrainingJob& job = run.job;
  const absl::StatusOr<std::optional<Checkpoint>> restored = program.Restore(run.folder.checkpoints_path());
  if (!restored.ok()) {
    RETURN_IF_ERROR(run.folder.CheckShared(run.cluster));
    // The key that was changed says more than the tensors that no longer fit.
    if (run.folder.HasJob()) RETURN_IF_ERROR(ChangesSinceLastStart(run).status());
    return restored.status();
  }
  if (!restored->has_value()) return absl::OkStatus();
  const Checkpoint& checkpoint = **restored;
  for (const std::string& skipped : checkpoint.skipped) Say(run.cluster, "warning: skipped " + skipped);
  ASSIGN_OR_RETURN(const std::vector<std::string> changes,
                   ChangesSince(job, run.notes, checkpoint.notes, checkpoint.path));
  if (!asked) RETURN_IF_ERROR(CheckSameSamples(job, run.notes, checkpoint.notes, checkpoint.path));
  if (checkpoint.step > job.steps()) {
    return job.Refuse(job.options().steps ? "steps" : "epochs", "the job ends at step ", job.steps(),
                      ", but ", checkpoint.path, " is at step ", checkpoint.step, " already");
  }
  Say(run.cluster, "resuming from " + checkpoint.path);
  for (const std::string& change : changes) Say(run.cluster, "note: " + change);
  job.ResumeFrom(checkpoint.notes);
  run.done = checkpoint.step;
  run.checkpoint = checkpoint.path;
  run.leaderboard.ResumeFrom(checkpoint.notes, run.done, EvaluatesAgain(run));
  return absl::OkStatus();
}

// For a folder without checkpoints. To train there would replace a model that nothing can bring back.
absl::StatusOr<bool> HasFinished(const RunContext& run) {
  bool finished = false;
  RETURN_IF_ERROR(OnLeader(run.cluster, [&]() -> absl::Status {
    if (!run.folder.HasModel()) return absl::OkStatus();
    const auto refuse = [&](std::string_view reason) {
      return Invalid(reason, ", but the run in ", run.folder.path(),
                     " has saved its model and left no checkpoint; choose another folder with --out, or pass "
                     "--overwrite");
    };
    ASSIGN_OR_RETURN(const std::vector<std::string> changes, ChangesSinceLastStart(run));
    if (!changes.empty()) return refuse(changes[0]);
    const bool evaluates = run.job.eval().has_value();
    if (run.folder.locked()) {
      ASSIGN_OR_RETURN(finished, run.folder.metrics().EndsAt(run.job.steps(), evaluates));
    }
    run.leaderboard.Recall(run.folder, run.job.steps());
    finished |= run.leaderboard.stops();
    if (finished) return absl::OkStatus();
    return refuse(absl::StrCat("the job ends ", evaluates ? "with an evaluation " : "", "at step ",
                               run.job.steps(), " and metrics.jsonl does not"));
  }));
  return LeaderSays(run.cluster, finished);
}

// At its checkpoint, with the patience that the job has now.
absl::StatusOr<bool> HasStoppedEarly(const RunContext& run) {
  if (run.done == 0 || run.done == run.job.steps()) return false;
  if (run.cluster.rank() == 0) run.leaderboard.Recall(run.folder, run.done);
  return LeaderSays(run.cluster, run.leaderboard.stops());
}

}  // namespace

// A count of restarts does not say whose run is in the folder: the attempt before may have been refused, or
// have died before it looked. So each launcher's job has a name too, which the folder keeps.
void AddLaunches(RunOptions& run) {
  const auto add = [&](std::string_view launcher, std::string_view id, bool continues) {
    if (id.empty()) return;
    run.launches.push_back(absl::StrCat(launcher, " ", id));
    if (continues) run.restarted_by.push_back(run.launches.back());
  };
  add("sluice", LaunchVariable("SLUICE_LAUNCH_ID"), true);
  // Its run id is "none" or the user's choice, but each torchrun makes a folder of its own for its attempts.
  // It does not count a restart that follows a change of its nodes.
  const std::string_view error_file = LaunchVariable("TORCHELASTIC_ERROR_FILE");
  if (const size_t end = error_file.rfind("/attempt_"); end != std::string_view::npos)
    add("torchrun", error_file.substr(0, end), true);
  // One allocation may hold many runs, one after another.
  int requeues = 0;
  add(absl::StrCat("slurm ", LaunchVariable("SLURM_CLUSTER_NAME")), LaunchVariable("SLURM_JOB_ID"),
      absl::SimpleAtoi(LaunchVariable("SLURM_RESTART_COUNT"), &requeues) && requeues > 0);
}

absl::StatusOr<Run> Run::In(const std::string& folder, const RunOptions& flags, const Cluster& cluster) {
  Run run(folder, cluster);
  ASSIGN_OR_RETURN(run.launches_, GatherLaunches(cluster, flags.launches));
  ASSIGN_OR_RETURN(const std::set<std::string> restarters, GatherLaunches(cluster, flags.restarted_by));
  const std::vector<std::string> earlier =
      cluster.rank() == 0 ? run.folder_.Launches() : std::vector<std::string>();
  const bool restarted =
      std::ranges::any_of(earlier, [&](const std::string& launch) { return restarters.contains(launch); });
  // A node that is missing now may come back.
  if (restarted) run.launches_.insert(earlier.begin(), earlier.end());
  run.overwrite_ = flags.overwrite && !restarted;
  ASSIGN_OR_RETURN(run.resume_, LeaderSays(cluster, flags.resume || restarted));
  ASSIGN_OR_RETURN(run.asked_to_resume_, LeaderSays(cluster, flags.resume));
  ASSIGN_OR_RETURN(run.trace_, LeaderSays(cluster, flags.trace));
  return run;
}

absl::Status Run::Claim(const TrainingJob& job) {
  if (resume_ && overwrite_) return Invalid("--resume and --overwrite exclude each other");
  if (!overwrite_ && !(resume_ && folder_.HasRun())) {
    RETURN_IF_ERROR(folder_.CheckUnused());
    // An empty metrics.jsonl may belong to a run that is starting just now.
    RETURN_IF_ERROR(folder_.LockIfUsed());
    return folder_.CheckUnused();
  }
  RETURN_IF_ERROR(folder_.LockIfUsed());
  return job.CheckInputsSurvive(folder_, overwrite_);
}

absl::Status Run::Start(RunContext& run, const Program& program) {
  const TrainingJob& job = run.job;
  ASSIGN_OR_RETURN(TrainingJob::Description about, job.Describe(folder_, cluster_, !run.checkpoint.empty()));
  run.form = about.form;
  run.notes.merge(about.notes);
  AddToNotes(about.form.metadata, run.notes);
  // Only now, so that a job that is refused leaves nothing.
  if (job.saves_checkpoints()) RETURN_IF_ERROR(folder_.CheckShared(cluster_));
  Leaderboard& leaderboard = run.leaderboard;
  leaderboard.AddToNotes(run.notes);
  ASSIGN_OR_RETURN(const bool stopped, HasStoppedEarly(run));
  run.end = stopped ? run.done : job.steps();
  RETURN_IF_ERROR(OnLeader(cluster_, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::vector<std::string> own, folder_.KeepUsersOwn(about.added));
    if (!own.empty())
      Print(absl::StrCat("note: the folder has its own ", absl::StrJoin(own, ", "),
                         ", which the run leaves as it is\n"));
    if (overwrite_) RETURN_IF_ERROR(folder_.Clear());
    RETURN_IF_ERROR(folder_.Start({.job_yaml = about.job_yaml,
                                   .launches = {launches_.begin(), launches_.end()},
                                   .added = about.added,
                                   .done = run.done,
                                   .keep_evaluation = run.done > 0 && (stopped || !EvaluatesAgain(run)),
                                   .trains = run.done < run.end}));
    leaderboard.Recall(folder_, run.done);
    if (!leaderboard.saved_is_stale()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string aside, folder_.SetBestModelAside());
    Print(absl::StrCat("note: the best model was chosen by another figure or on other samples, and is now ",
                       aside, "\n"));
    return absl::OkStatus();
  }));
  if (about.logs) folder_.StartLog(cluster_.rank());
  run.logs = about.logs;
  const std::string intent = absl::StrCat("training ", about.name, " for ", Plural(job.steps(), "step"),
                                          " on ", Plural(cluster_.size(), "rank"), " of ", program.device(),
                                          "; results go to ", folder_.path());
  run.Log(absl::StrCat("rank ", cluster_.rank(), ": ", intent, ", from step ", run.done, "\n", about.log));
  if (cluster_.rank() == 0) Print(intent + "\n" + about.lines);
  return absl::OkStatus();
}

absl::StatusOr<RunEnd> Run::Train(const TrainingJob& job) {
  RETURN_IF_ERROR(OnLeader(cluster_, [&] { return Claim(job); }));
  const absl::StatusOr<Notes> notes = DescribeJob(job);
  RETURN_IF_ERROR(cluster_.Agree(notes.status()));
  Leaderboard leaderboard(job, *notes);
  RunContext run{job, cluster_, folder_, time_, leaderboard, trace_, *notes};
  JobBuilder builder = job.Builder(/*whole_run=*/true);
  JobSpec& spec = JobSpecOf(builder.Trace(trace_));
  if (resume_ && spec.parallel.automatic && cluster_.rank() == 0) {
    // Restore reports any fault in the checkpoint.
    const auto newest = CheckpointWeights::Find(folder_.checkpoints_path());
    if (newest.ok() && newest->has_value()) spec.earlier_choice = LayoutInNotes((*newest)->notes);
  }
  ASSIGN_OR_RETURN(Program program, job.Compile(builder, cluster_));
  RETURN_IF_ERROR(CheckFigures(job, program));
  if (resume_) RETURN_IF_ERROR(cluster_.Agree(Restore(run, program, asked_to_resume_)));
  if (spec.parallel.automatic) AddLayoutToNotes(RunnerOf(program).decision().strategy, run.notes);
  if (resume_ && run.checkpoint.empty()) {
    ASSIGN_OR_RETURN(const bool finished, HasFinished(run));
    Say(cluster_,
        finished ? absl::StrCat("the run in ", folder_.path(), " has finished already")
                 : absl::StrCat("there is no checkpoint in ", folder_.path(), ", so starting from step 0"));
    if (finished) return RunEnd{.program = std::move(program), .lacks_weights = true};
  }
  if (run.checkpoint.empty()) RETURN_IF_ERROR(job.LoadWeights(program, cluster_));
  RETURN_IF_ERROR(Start(run, program));

  absl::StatusOr<RunEnd> outcome = RunLoop(run, std::move(program));
  if (!outcome.ok()) run.Log(outcome.status().message());
  // No rank may leave before rank 0 has written its files.
  absl::Status left = cluster_.Agree(absl::OkStatus());
  if (outcome.ok() && !left.ok()) return left;
  return outcome;
}

}  // namespace sluice
