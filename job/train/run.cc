// `sluice run` up to its first step: whose folder it is, and where to start from.
#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/data/sources/sample_source.h"
#include "job/io/file_system.h"
#include "job/ranks/cluster_state.h"
#include "job/setup/image_settings.h"
#include "job/setup/model/architecture.h"
#include "job/train/interruption.h"
#include "job/train/job_changes.h"
#include "job/train/report.h"
#include "job/train/saved_model.h"
#include "job/train/trainer.h"
#include "tools/cli/commands/commands.h"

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

absl::Status Claim(RunFolder& folder, const std::string& job_path, const JobFile& file, bool resume,
                   bool overwrite) {
  if (resume && overwrite) return Invalid("--resume and --overwrite exclude each other");
  if (!overwrite && !(resume && folder.HasRun())) {
    RETURN_IF_ERROR(folder.CheckUnused());
    // An empty metrics.jsonl may belong to a run that is starting just now.
    RETURN_IF_ERROR(folder.LockIfUsed());
    return folder.CheckUnused();
  }
  RETURN_IF_ERROR(folder.LockIfUsed());
  // A resumed run leaves the job.yaml that it was given as it is.
  if (overwrite || !folder.IsJob(job_path)) RETURN_IF_ERROR(folder.CheckSurvives(job_path));
  for (const auto& [key, path] : PathsByKey(file.job))
    RETURN_IF_ERROR(file.places.Blame(key, folder.CheckSurvives(path)));
  return absl::OkStatus();
}

absl::StatusOr<JobFile> LastJob(const RunFolder& folder) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder.job_path(), kMaxJobBytes));
  return JobFile::Parse(folder.job_path(), text);
}

absl::StatusOr<std::vector<std::string>> ChangesSinceLastStart(const RunContext& run) {
  ASSIGN_OR_RETURN(const JobFile before, LastJob(run.folder));
  return ChangesSince(run.setup, run.notes, DescribeKeys(before.job), run.folder.job_path());
}

// As overrides, the keys that the job leaves to `model.weights`, with the values that those gave when the run
// began. They may have gone or changed since. Any fault in the files is reported later.
std::vector<std::string> KeysFromFirstWeights(const JobOptions& options, const RunFolder& folder) {
  if (!folder.HasCheckpoint() && !folder.HasModel()) return {};
  const absl::StatusOr<JobFile> now = JobFile::Read(options.path, options.overrides);
  const absl::StatusOr<JobFile> before = LastJob(folder);
  if (!now.ok() || !before.ok()) return {};
  const config::Model& model = now->job.model();
  if (!model.has_weights() && !before->job.model().has_weights()) return {};
  std::vector<std::string> keys = OpenArchitectureKeys(model);
  if (HasPhotos(now->job.data().train()) && now->job.data().image().mean().empty())
    keys.emplace_back("data.image.mean");
  if (HasPhotos(now->job.data().train()) && now->job.data().image().std().empty())
    keys.emplace_back("data.image.std");
  if (model.kind_case() == before->job.model().kind_case() && !GivenClassCount(model) &&
      !model.has_class_names() && !now->job.data().train().has_image_folder())
    keys.push_back(ClassCountKey(model));
  const std::map<std::string, std::string> values = ValuesByKey(before->job);
  std::erase_if(keys, [&](const std::string& key) { return !values.contains(key); });
  for (std::string& key : keys) key += "=" + values.at(key);
  return keys;
}

absl::StatusOr<JobSetup> LoadToResume(JobOptions options, const RunFolder& folder, const Cluster& cluster) {
  const std::string own =
      cluster.rank() == 0 ? absl::StrJoin(KeysFromFirstWeights(options, folder), "\n") : "";
  ASSIGN_OR_RETURN(const std::vector<std::string> all, StateOf(cluster).peers->AllGather(own));
  for (const std::string_view key : absl::StrSplit(all[0], '\n', absl::SkipEmpty()))
    options.overrides.emplace_back(key);
  options.resumed.emplace();
  // Restore reports any fault in the checkpoint.
  const auto newest = CheckpointWeights::Find(folder.checkpoints_path());
  if (newest.ok() && newest->has_value()) {
    for (const auto& [name, shape] : (*newest)->shapes) options.resumed->insert(name);
  }
  return JobSetup::Load(options, cluster);
}

// Lets the saved model name its classes and prepare its images, and says if its first weights saw other
// crops.
absl::Status DescribeModel(RunContext& run) {
  const JobModel& model = run.setup.model();
  Metadata& metadata = run.model_metadata;
  RecordArchitecture(run.setup.file().job.model(), metadata);
  if (!model.class_names().empty()) RecordClassNames(model.class_names(), metadata);
  if (HasPhotos(run.setup.file().job.data().train())) {
    ASSIGN_OR_RETURN(const image::Recipe recipe, RecipeOf(run.setup.file(), model, Mode::kEvaluate));
    RecordPreprocessing(recipe, metadata);
    const std::string notice = model.DescribeOtherEvaluation(recipe);
    if (!notice.empty() && run.checkpoint.empty()) Say(run.cluster, "note: " + notice);
  }
  AddToNotes(metadata, run.notes);
  return absl::OkStatus();
}

// Leaves `run.checkpoint` empty if there is none. Only a user who `asked` for it goes on with changed
// samples.
absl::Status Restore(RunContext& run, Program& program, bool asked) {
  const JobSetup& setup = run.setup;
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
                   ChangesSince(setup, run.notes, checkpoint.notes, checkpoint.path));
  if (!asked) RETURN_IF_ERROR(CheckSameSamples(setup, run.notes, checkpoint.notes, checkpoint.path));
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
  TimeAccount time;
  RunFolder folder(flags.folder.value_or(RunFolder::DefaultFor(options.path)));
  ASSIGN_OR_RETURN(std::set<std::string> launches, GatherLaunches(cluster, flags.launches));
  ASSIGN_OR_RETURN(const std::set<std::string> restarters, GatherLaunches(cluster, flags.restarted_by));
  const std::vector<std::string> earlier =
      cluster.rank() == 0 ? folder.Launches() : std::vector<std::string>();
  const bool restarted =
      std::ranges::any_of(earlier, [&](const std::string& launch) { return restarters.contains(launch); });
  // A node that is missing now may come back.
  if (restarted) launches.insert(earlier.begin(), earlier.end());
  const bool overwrite = flags.overwrite && !restarted;
  ASSIGN_OR_RETURN(const bool resume, LeaderSays(cluster, flags.resume || restarted));
  ASSIGN_OR_RETURN(const bool asked, LeaderSays(cluster, flags.resume));
  ASSIGN_OR_RETURN(const JobSetup setup,
                   resume ? LoadToResume(options, folder, cluster) : JobSetup::Load(options, cluster));
  RETURN_IF_ERROR(
      OnLeader(cluster, [&] { return Claim(folder, options.path, setup.file(), resume, overwrite); }));

  RunContext run{setup, cluster, folder, time};
  const absl::StatusOr<Notes> notes = DescribeJob(setup);
  RETURN_IF_ERROR(cluster.Agree(notes.status()));
  run.notes = *notes;
  ASSIGN_OR_RETURN(run.trace, LeaderSays(cluster, flags.trace));
  ASSIGN_OR_RETURN(Program program,
                   setup.Compile(setup.Builder(/*with_evaluation=*/true).Trace(run.trace), cluster));
  if (resume) RETURN_IF_ERROR(cluster.Agree(Restore(run, program, asked)));
  if (resume && run.checkpoint.empty()) {
    ASSIGN_OR_RETURN(const bool finished, HasFinished(run));
    Say(cluster,
        finished ? absl::StrCat("the run in ", folder.path(), " has finished already")
                 : absl::StrCat("there is no checkpoint in ", folder.path(), ", so starting from step 0"));
    if (finished) return absl::OkStatus();
  }
  if (run.checkpoint.empty()) RETURN_IF_ERROR(setup.LoadWeights(program, cluster));
  run.notes[kNamingNote] = setup.model().naming();
  RETURN_IF_ERROR(DescribeModel(run));

  // Only now, so that a job that is refused leaves nothing.
  if (setup.saves_checkpoints()) RETURN_IF_ERROR(folder.CheckShared(cluster));
  config::Job filled = setup.file().job;
  filled.mutable_launch()->set_nproc_per_node(StateOf(cluster).local_size);
  RETURN_IF_ERROR(OnLeader(cluster, [&] {
    if (overwrite) RETURN_IF_ERROR(folder.Clear());
    const bool evaluates_again =
        setup.EvaluatesAfter(run.done) || (setup.eval() && run.done == setup.steps());
    return folder.Start(
        {.job_yaml = folder.IsJob(options.path) ? std::nullopt : std::optional(ToYaml(filled)),
         .launches = {launches.begin(), launches.end()},
         .done = run.done,
         .keep_evaluation = run.done > 0 && !evaluates_again,
         .trains = run.done < setup.steps()});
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
