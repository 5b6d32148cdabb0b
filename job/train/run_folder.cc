#include "job/train/run_folder.h"

#include <filesystem>
#include <system_error>

#include "core/status.h"
#include "glog/logging.h"
#include "job/files/file_system.h"
#include "job/files/safetensors.h"

namespace sluice {
namespace {

constexpr std::string_view kMetrics = "metrics.jsonl";
constexpr std::string_view kModel = "model.safetensors";
constexpr std::string_view kJob = "job.yaml";
constexpr std::string_view kTrace = "trace.json";
constexpr std::string_view kResults[] = {kMetrics, kModel, kJob, kTrace};
// Never deleted: the folder may be the user's own, and glog gives each file a new name.
constexpr std::string_view kLogs = "logs";

}  // namespace

std::string RunFolder::DefaultFor(const std::string& job_path) {
  return "runs" / std::filesystem::path(job_path).stem();
}

std::string RunFolder::PathOf(std::string_view name) const { return std::filesystem::path(path_) / name; }

absl::Status RunFolder::CheckUnused() const {
  for (const std::string_view name : kResults) {
    if (std::error_code error; std::filesystem::exists(PathOf(name), error)) {
      return Invalid(PathOf(name), " exists already; choose another folder with --out, or pass --overwrite");
    }
  }
  return absl::OkStatus();
}

absl::Status RunFolder::CheckSurvives(const std::string& file) const {
  for (const std::string_view name : kResults) {
    if (std::error_code error; std::filesystem::equivalent(PathOf(name), file, error)) {
      return Invalid("the run would delete its own input, ", file, "; choose another folder with --out");
    }
  }
  return absl::OkStatus();
}

absl::Status RunFolder::Create(std::string_view job_yaml, bool overwrite) {
  FileSystem& files = FileSystem::Local();
  const auto create = [&]() -> absl::Status {
    RETURN_IF_ERROR(files.CreateFolder(path_));
    if (overwrite) {
      for (const std::string_view name : kResults) RETURN_IF_ERROR(files.Remove(PathOf(name)));
    }
    // First, since only one of two runs that race for the folder can create it.
    ASSIGN_OR_RETURN(metrics_, files.CreateFile(PathOf(kMetrics)));
    RETURN_IF_ERROR(files.CreateFolder(PathOf(kLogs)));
    return ReplaceFile(PathOf(kJob), {&job_yaml, 1});
  };
  // Nothing has run yet, so the folder that was asked for is at fault.
  const absl::Status status = create();
  return status.ok() ? status : Invalid(status.message());
}

void RunFolder::StartLog(int rank) const {
  const std::string name = absl::StrCat("rank", rank);
  google::SetLogSymlink(google::GLOG_INFO, name.c_str());
  google::SetLogDestination(google::GLOG_INFO, absl::StrCat(PathOf(kLogs), "/", name, ".log.").c_str());
}

absl::Status RunFolder::SaveModel(const Tensors& weights) const {
  return SaveSafetensors(PathOf(kModel), weights);
}

absl::Status RunFolder::SaveTrace(std::string_view json) const {
  return ReplaceFile(PathOf(kTrace), {&json, 1});
}

}  // namespace sluice
