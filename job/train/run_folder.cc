#include "job/train/run_folder.h"

#include <unistd.h>
#include <algorithm>

#include <filesystem>
#include <fstream>
#include <limits>
#include <random>
#include <system_error>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/checkpoint/archive.h"
#include "job/io/file_system.h"
#include "job/ranks/cluster_state.h"

namespace sluice {
namespace {

constexpr std::string_view kMetrics = "metrics.jsonl";
constexpr std::string_view kModel = "model.safetensors";
// Where the model of a finished run goes when that is extended.
constexpr std::string_view kPreviousModel = "previous_model.safetensors";
constexpr std::string_view kAverageModel = "model_ema.safetensors";
constexpr std::string_view kPreviousAverage = "previous_model_ema.safetensors";
constexpr std::string_view kBestModel = "model_best.safetensors";
constexpr std::string_view kPreviousBest = "previous_model_best.safetensors";
constexpr std::string_view kJob = "job.yaml";
constexpr std::string_view kTrace = "trace.json";
constexpr std::string_view kResults[] = {
    kMetrics,   kModel,        kPreviousModel, kAverageModel, kPreviousAverage,
    kBestModel, kPreviousBest, kJob,           kTrace};
constexpr std::string_view kCheckpoints = "checkpoints";
constexpr std::string_view kLaunches = "launch.txt";
// Lists the AddedFiles, which are common names.
constexpr std::string_view kAdded = "added.txt";
constexpr char kShards[] = "model-[0-9]*-of-[0-9]*.safetensors";
constexpr std::string_view kPreviousShards = "previous_model";
// Never deleted: the folder may be the user's own, and glog gives each file a new name.
constexpr std::string_view kLogs = "logs";

// The paths of those entries of a folder whose names match. The folder need not exist.
std::vector<std::string> Matching(const std::string& folder, const std::string& pattern) {
  std::vector<std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (NameMatches(pattern, entry->path().filename())) paths.push_back(entry->path());
  }
  return paths;
}

// A network file system remembers for a while that a name was missing, unless its folder is opened anew.
bool Appears(const std::filesystem::path& file) {
  constexpr double kPatienceSeconds = 3;
  std::error_code error;
  for (const Stopwatch waiting; !exists(file, error);) {
    if (waiting.seconds() > kPatienceSeconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::filesystem::path folder;
    for (const std::filesystem::path& name : absolute(file, error).parent_path())
      const std::filesystem::directory_iterator opened(folder /= name, error);
  }
  return true;
}

}  // namespace

std::string RunFolder::DefaultFor(const std::string& job_path) {
  return "runs" / std::filesystem::path(job_path).stem();
}

std::string RunFolder::PathOf(std::string_view name) const { return std::filesystem::path(path_) / name; }
std::string RunFolder::job_path() const { return PathOf(kJob); }
std::string RunFolder::model_path() const { return PathOf(kModel); }
std::string RunFolder::average_model_path() const { return PathOf(kAverageModel); }
std::string RunFolder::best_model_path() const { return PathOf(kBestModel); }
std::string RunFolder::metrics_path() const { return PathOf(kMetrics); }
std::string RunFolder::checkpoints_path() const { return PathOf(kCheckpoints); }

bool RunFolder::Has(std::string_view name) const {
  std::error_code error;
  return std::filesystem::exists(PathOf(name), error);
}

// A folder of this name is common, so whatever else it holds is the user's.
std::vector<std::string> RunFolder::Checkpoints() const {
  const checkpoint::Archive archive(checkpoints_path());
  std::vector<std::string> paths = archive.List().value_or(std::vector<std::string>());
  for (std::string& path : paths) path = archive.PathOf(path);
  return paths;
}

bool RunFolder::HasRun() const { return Has(kMetrics) || HasCheckpoint(); }
bool RunFolder::HasJob() const { return Has(kJob); }
bool RunFolder::HasModel() const {
  return Has(kModel) || (Has(kShardIndex) && Added().contains(kShardIndex));
}

bool RunFolder::IsJob(const std::string& file) const {
  std::error_code error;
  return std::filesystem::equivalent(job_path(), file, error);
}

std::vector<std::string> RunFolder::LinesOf(std::string_view name) const {
  std::vector<std::string> lines;
  std::ifstream file(PathOf(name));
  for (std::string line; std::getline(file, line);) {
    if (!line.empty()) lines.push_back(line);
  }
  return lines;
}

std::vector<std::string> RunFolder::Launches() const { return LinesOf(kLaunches); }

std::set<std::string> RunFolder::Added() const {
  std::set<std::string> names;
  for (const std::string& name : LinesOf(kAdded)) {
    if (!absl::StrContains(name, "..") && !name.starts_with('/') && HasRun()) names.insert(name);
  }
  return names;
}

absl::StatusOr<std::vector<std::string>> RunFolder::KeepUsersOwn(AddedFiles& files) const {
  std::vector<std::string> theirs;
  for (const auto& [name, text] : files) {
    if (!HasUsersOwn(name)) continue;
    if (!text)
      return Invalid(PathOf(name), " exists already, and is no run's; choose another folder with --out");
    theirs.push_back(name);
  }
  for (const std::string& name : theirs) files.erase(name);
  return theirs;
}

absl::Status RunFolder::Add(const AddedFiles& added, bool anew) const {
  if (added.empty()) return absl::OkStatus();
  std::set<std::string> names = Added();
  for (const auto& [name, text] : added) names.insert(name);
  RETURN_IF_ERROR(ReplaceFile(PathOf(kAdded), absl::StrJoin(names, "\n") + "\n"));
  for (const auto& [name, text] : added) {
    if (text && (anew || !Has(name))) RETURN_IF_ERROR(ReplaceFile(PathOf(name), *text));
  }
  return absl::OkStatus();
}

// A kill may have cut an earlier try short, so no shard that has been moved is removed.
absl::Status RunFolder::SetShardsAside() const {
  FileSystem& files = FileSystem::Local();
  const std::filesystem::path aside = PathOf(kPreviousShards);
  AddedFiles listed{{std::string(kPreviousShards), std::nullopt}};
  RETURN_IF_ERROR(KeepUsersOwn(listed).status());
  RETURN_IF_ERROR(Add(listed, /*anew=*/false));
  if (std::error_code error; exists(aside / kShardIndex, error)) RETURN_IF_ERROR(files.Remove(aside));
  RETURN_IF_ERROR(files.CreateFolder(aside));
  std::vector<std::string> paths = Matching(path_, kShards);
  paths.push_back(PathOf(kShardIndex));
  for (const std::filesystem::path path : paths) RETURN_IF_ERROR(files.Rename(path, aside / path.filename()));
  return absl::OkStatus();
}

absl::Status RunFolder::CheckShared(const Cluster& cluster) const {
  if (cluster.size() == 1) return absl::OkStatus();
  std::string probe;
  std::vector<std::filesystem::path> made;  // From the innermost.
  std::error_code error;
  absl::Status status;
  if (cluster.rank() == 0) {
    // The checkpoints' own folder may be a link to another disk.
    probe = absl::StrCat(Has(kCheckpoints) ? kCheckpoints : ".", "/.probe-", std::random_device()());
    for (std::filesystem::path folder = path_; !folder.empty() && !exists(folder, error) && !error;
         folder = folder.parent_path()) {
      made.push_back(folder);
    }
    status = FileSystem::Local().CreateFolder(PathOf(probe));
  }
  status = cluster.Agree(status.ok() ? status : Invalid(status.message()));
  const absl::StatusOr<std::vector<std::string>> probes = StateOf(cluster).peers->AllGather(probe);
  status.Update(probes.status());
  if (status.ok()) {
    status = cluster.Agree(
        Appears(PathOf(probes->front()))
            ? absl::OkStatus()
            : Invalid("rank ", cluster.rank(), " does not see rank 0's folder at ", path_,
                      ", but all ranks must share the folder to save checkpoints; give --out a folder that "
                      "every node has mounted, or set checkpoint.keep to 0"));
  }
  if (cluster.rank() == 0) std::filesystem::remove(PathOf(probe), error);
  // Each goes only if it is empty.
  for (size_t i = 0; !status.ok() && i < made.size(); ++i) std::filesystem::remove(made[i], error);
  return status;
}

absl::Status RunFolder::CheckUnused() const {
  const auto refuse = [&](const std::string& path) {
    return Invalid(path, " exists already; choose another folder with --out, or pass ",
                   HasRun() ? "--resume or " : "", "--overwrite");
  };
  for (const std::string_view name : kResults) {
    // A run that is killed before it has named its launch leaves this, and its restart must get in.
    std::error_code error;
    if (name == kMetrics && std::filesystem::file_size(PathOf(name), error) == 0) continue;
    if (Has(name)) return refuse(PathOf(name));
  }
  if (const std::vector<std::string> events = EventFile::In(path_); !events.empty()) return refuse(events[0]);
  const std::vector<std::string> checkpoints = Checkpoints();
  return checkpoints.empty() ? absl::OkStatus() : refuse(checkpoints[0]);
}

absl::Status RunFolder::CheckSurvives(const std::string& file) const {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(file, error);
  for (const std::string_view name : {kModel, std::string_view(kShardIndex)}) {
    if (is_folder) RETURN_IF_ERROR(CheckSurvives(std::filesystem::path(file) / name));
  }
  const bool gives_checkpoint = is_folder && HasCheckpoint() &&
                                (std::filesystem::equivalent(path_, file, error) ||
                                 std::filesystem::equivalent(checkpoints_path(), file, error));
  const auto is_file = [&](std::string_view name) {
    return std::filesystem::equivalent(PathOf(name), file, error);
  };
  const bool is_result = std::ranges::any_of(kResults, is_file) || (is_file(kShardIndex) && HasModel()) ||
                         (is_file(kOnnxModel) && !HasUsersOwn(kOnnxModel)) ||
                         (Added().contains(std::string(kPreviousShards)) &&
                          is_file(absl::StrCat(kPreviousShards, "/", kShardIndex)));
  const bool in_checkpoint = std::ranges::any_of(Checkpoints(), [&](const std::string& checkpoint) {
    return std::filesystem::equivalent(checkpoint, std::filesystem::path(file).parent_path(), error);
  });
  if (!is_result && !in_checkpoint && !gives_checkpoint) return absl::OkStatus();
  return Invalid("the run would delete its own input, ", file, "; choose another folder with --out");
}

absl::Status RunFolder::Lock(bool must_be_new) {
  if (locked()) return metrics_->Ownership()();
  ASSIGN_OR_RETURN(metrics_, MetricsFile::Open(PathOf(kMetrics), must_be_new));
  return absl::OkStatus();
}

absl::Status RunFolder::LockIfUsed() {
  return Has(kMetrics) ? Lock(/*must_be_new=*/false) : absl::OkStatus();
}

// In this order, whatever a kill leaves of the old run can still be resumed.
absl::Status RunFolder::Clear() {
  FileSystem& files = FileSystem::Local();
  RETURN_IF_ERROR(files.CreateFolder(path_));
  RETURN_IF_ERROR(Lock(/*must_be_new=*/false));
  for (const std::string_view name :
       {kModel, kPreviousModel, kAverageModel, kPreviousAverage, kBestModel, kPreviousBest, kTrace})
    RETURN_IF_ERROR(files.Remove(PathOf(name)));
  const std::set<std::string> added = Added();
  for (const std::filesystem::path name : added) {
    RETURN_IF_ERROR(files.Remove(PathOf(name.string())));
    // Its folder goes once it is empty.
    if (name.has_parent_path()) rmdir(PathOf(name.parent_path().string()).c_str());
  }
  if (added.contains(kShardIndex)) {
    for (const std::string& shard : Matching(path_, kShards)) RETURN_IF_ERROR(files.Remove(shard));
  }
  if (!added.empty()) RETURN_IF_ERROR(files.Remove(PathOf(kAdded)));
  std::error_code error;
  if (!std::filesystem::is_directory(checkpoints_path(), error)) return absl::OkStatus();
  // As for the save of a step after all others: the drafts go, and then every checkpoint before it.
  constexpr int64_t kLastStep = std::numeric_limits<int64_t>::max();
  const checkpoint::Archive archive(checkpoints_path());
  RETURN_IF_ERROR(archive.Begin(kLastStep));
  RETURN_IF_ERROR(files.Remove(archive.DraftOf(kLastStep)));
  return archive.Prune(kLastStep, /*keep=*/1, /*damaged=*/{});
}

absl::Status RunFolder::Start(const Beginning& beginning) {
  const auto& [job_yaml, launches, added, done, keep_evaluation, trains] = beginning;
  FileSystem& files = FileSystem::Local();
  RETURN_IF_ERROR(files.CreateFolder(path_));
  // Only one of two runs that race for a new folder can create the file.
  RETURN_IF_ERROR(Lock(/*must_be_new=*/true));
  // Before any file that makes the folder count as used, or a restart would be turned away from its own run.
  if (!launches.empty() || Has(kLaunches))
    RETURN_IF_ERROR(ReplaceFile(PathOf(kLaunches), absl::StrJoin(launches, "\n") + "\n"));
  if (trains && Has(kShardIndex) && Added().contains(kShardIndex)) RETURN_IF_ERROR(SetShardsAside());
  for (const char* name : {kOnnxModel, kOnnxData}) {
    if (trains && !HasUsersOwn(name)) RETURN_IF_ERROR(files.Remove(PathOf(name)));
  }
  if (trains && Has(kModel)) RETURN_IF_ERROR(files.Rename(model_path(), PathOf(kPreviousModel)));
  if (trains && Has(kAverageModel))
    RETURN_IF_ERROR(files.Rename(average_model_path(), PathOf(kPreviousAverage)));
  RETURN_IF_ERROR(metrics_->KeepUpTo(done, keep_evaluation));
  // The drafts that ReplaceFile leaves when it is killed.
  std::set<std::string> replaced = Added();
  for (const std::string_view name : {kModel, kAverageModel, kBestModel, kJob, kTrace, kLaunches, kAdded})
    replaced.emplace(name);
  if (replaced.contains(kShardIndex)) replaced.insert(kShards);
  for (const std::filesystem::path name : replaced) {
    for (const std::string& draft :
         Matching(path_ / name.parent_path(), name.filename().string() + ".[0-9]*-[0-9]*.tmp"))
      RETURN_IF_ERROR(files.Remove(draft));
  }
  if (job_yaml) RETURN_IF_ERROR(ReplaceFile(job_path(), *job_yaml));
  RETURN_IF_ERROR(Add(added, /*anew=*/done == 0));
  ASSIGN_OR_RETURN(events_, EventFile::Start(path_, PathOf(kMetrics)));
  return absl::OkStatus();
}

absl::StatusOr<std::string> RunFolder::SetBestModelAside() const {
  RETURN_IF_ERROR(FileSystem::Local().Rename(best_model_path(), PathOf(kPreviousBest)));
  return PathOf(kPreviousBest);
}

absl::Status RunFolder::Record(std::string_view row) {
  constexpr double kSecondsBetweenChecks = 1;
  if (since_check_.seconds() > kSecondsBetweenChecks) {
    since_check_ = {};
    RETURN_IF_ERROR(metrics_->Ownership()());
  }
  RETURN_IF_ERROR(metrics_->Append(row));
  return events_->Append(row);
}

void RunFolder::StartLog(int rank) const {
  FileSystem::Local().CreateFolder(PathOf(kLogs)).IgnoreError();
  const std::string name = absl::StrCat("rank", rank);
  google::SetLogSymlink(google::GLOG_INFO, name.c_str());
  google::SetLogDestination(google::GLOG_INFO, absl::StrCat(PathOf(kLogs), "/", name, ".log.").c_str());
}

absl::Status RunFolder::SaveTrace(std::string_view json) const {
  RETURN_IF_ERROR(metrics_->Ownership()());
  return ReplaceFile(PathOf(kTrace), json);
}

}  // namespace sluice
