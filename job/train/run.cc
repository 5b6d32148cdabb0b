// `sluice run` up to its first step: whose folder it is, and where to start from.
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "core/status.h"
#include "glog/logging.h"
#include "job/files/file_system.h"
#include "job/train/commands.h"
#include "job/train/interruption.h"
#include "job/train/job_changes.h"
#include "job/train/report.h"
#include "job/train/trainer.h"

namespace sluice {
namespace {

constexpr char kNamingNote[] = "weight names";
constexpr int64_t kMaxJobBytes = 4 << 20;

// Only rank 0 touches the folder. Nothing has run yet, so the folder that was asked for is at fault.
absl::Status OnLeader(const Cluster& cluster, absl::FunctionRef<absl::Status()> work) {
  const absl::Status status = cluster.rank() == 0 ? work() : absl::OkStatus();
  return cluster.Agree(status.ok() ? status : Invalid(status.message()));
}

void Say(const Cluster& cluster, const std::string& line) {
  if (cluster.rank() == 0) Print(line + "\n");
}

absl::Status Claim(RunFolder& folder, const JobFile& file, bool resume, bool overwrite) {
  if (resume && overwrite) return Invalid("--resume and --overwrite exclude each other");
  if (!overwrite && !(resume && folder.HasRun())) {
    RETURN_IF_ERROR(folder.CheckUnused());
    // An empty metrics.jsonl may belong to a run that is starting just now.
    RETURN_IF_ERROR(folder.LockIfUsed());
    return folder.CheckUnused();
  }
  RETURN_IF_ERROR(folder.LockIfUsed());
  RETURN_IF_ERROR(file.places.Blame("model.onnx.path", folder.CheckSurvives(file.job.model().onnx().path())));
  return file.places.Blame("model.weights", folder.CheckSurvives(file.job.model().weights()));
}

absl::StatusOr<std::vector<std::string>> ChangesSinceLastStart(const RunContext& run) {
  const std::string path = run.folder.job_path();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobBytes));
  ASSIGN_OR_RETURN(const JobFile before, JobFile::Parse(path, text));
  return ChangesSince(run.setup, run.notes, DescribeKeys(before.job), path);
}

// Leaves `run.checkpoint` empty if there is none.
absl::Status Restore(RunContext& run, Program& program) {
  const JobSetup& setup = run.setup;
  const absl::StatusOr<std::optional<Checkpoint>> restored = program.Restore(run.folder.checkpoints_path());
  if (!restored.ok()) {
    // The key that was changed says more than the tensors that no longer fit.
    if (run.folder.HasJob()) RETURN_IF_ERROR(ChangesSinceLastStart(run).status());
    return restored.status();
  }
  if (!restored->has_value()) return absl::OkStatus();
  const Checkpoint& checkpoint = **restored;
  for (const std::string& skipped : checkpoint.skipped) Say(run.cluster, "warning: skipped " + skipped);
  ASSIGN_OR_RETURN(const std::vector<std::string> changes,
                   ChangesSince(setup, run.notes, checkpoint.notes, checkpoint.path));
  if (checkpoint.step > setup.steps()) {
    return setup.file().places.Blame(setup.file().job.has_steps() ? "steps" : "epochs",
                                     Invalid("the job ends at step ", setup.steps(), ", but ",
                                             checkpoint.path, " is at step ", checkpoint.step, " already"));
  }
  Say(run.cluster, "resuming from " + checkpoint.path);
  for (const std::string& change : changes) Say(run.cluster, "note: " + change);
  if (checkpoint.notes.contains(kNamingNote)) setup.model().set_naming(checkpoint.notes.at(kNamingNote));
  run.done = checkpoint.step;
  run.checkpoint = checkpoint.path;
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
    const bool evaluates = run.setup.eval().has_value();
    if (run.folder.locked()) {
      ASSIGN_OR_RETURN(finished, run.folder.metrics().EndsAt(run.setup.steps(), evaluates));
    }
    if (finished) return absl::OkStatus();
    return refuse(absl::StrCat("the job ends ", evaluates ? "with an evaluation " : "", "at step ",
                               run.setup.steps(), " and metrics.jsonl does not"));
  }));
  return LeaderSays(run.cluster, finished);
}

}  // namespace

absl::Status RunJob(const JobOptions& options, const RunOptions& flags, const Cluster& cluster) {
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Load(options, cluster));
  RunFolder folder(flags.folder.value_or(RunFolder::DefaultFor(options.path)));
  const bool restarted = folder.IsOf(flags.restarted_by);
  const bool overwrite = flags.overwrite && !restarted;
  ASSIGN_OR_RETURN(const bool resume, LeaderSays(cluster, flags.resume || restarted));
  RETURN_IF_ERROR(OnLeader(cluster, [&] { return Claim(folder, setup.file(), resume, overwrite); }));

  RunContext run{setup, cluster, folder};
  const absl::StatusOr<Notes> notes = DescribeJob(setup);
  RETURN_IF_ERROR(cluster.Agree(notes.status()));
  run.notes = *notes;
  ASSIGN_OR_RETURN(run.trace, LeaderSays(cluster, flags.trace));
  ASSIGN_OR_RETURN(Program program,
                   setup.Compile(setup.Builder(/*with_evaluation=*/true).Trace(run.trace), cluster));
  if (resume) RETURN_IF_ERROR(cluster.Agree(Restore(run, program)));
  if (resume && run.checkpoint.empty()) {
    ASSIGN_OR_RETURN(const bool finished, HasFinished(run));
    Say(cluster,
        finished ? absl::StrCat("the run in ", folder.path(), " has finished already")
                 : absl::StrCat("there is no checkpoint in ", folder.path(), ", so starting from step 0"));
    if (finished) return absl::OkStatus();
  }
  if (run.checkpoint.empty()) RETURN_IF_ERROR(setup.LoadWeights(program, cluster));
  run.notes[kNamingNote] = setup.model().naming();

  // Only now, so that a job that is refused leaves nothing.
  config::Job filled = setup.file().job;
  filled.mutable_launch()->set_nproc_per_node(cluster.size());
  RETURN_IF_ERROR(OnLeader(cluster, [&] {
    if (overwrite) RETURN_IF_ERROR(folder.Clear());
    const bool evaluates_again =
        setup.EvaluatesAfter(run.done) || (setup.eval() && run.done == setup.steps());
    return folder.Start(ToYaml(filled), flags.launches, run.done,
                        /*keep_evaluation=*/run.done > 0 && !evaluates_again);
  }));
  folder.StartLog(cluster.rank());
  const std::string intent = absl::StrCat("training ", options.path, " for ", Plural(setup.steps(), "step"),
                                          " on ", Plural(cluster.size(), "rank"), " of ", program.device(),
                                          "; results go to ", folder.path());
  LOG(INFO) << "rank " << cluster.rank() << ": " << intent << ", from step " << run.done;
  if (cluster.rank() == 0) Print(intent + "\n" + setup.model().DescribeTraining());

  absl::Status status = Train(run, std::move(program));
  LOG_IF(WARNING, !status.ok()) << status.message();
  // No rank may leave before rank 0 has written its files.
  status.Update(cluster.Agree(absl::OkStatus()));
  return status;
}

}  // namespace sluice
