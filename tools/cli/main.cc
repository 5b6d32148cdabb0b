// The `sluice` command. For `run`, `bench` and `doctor` it starts itself again, once for each rank.
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "core/status.h"
#include "glog/logging.h"
#include "job/train/commands.h"
#include "tools/cli/arguments.h"
#include "tools/launch/launcher.h"

namespace sluice {
namespace {

using Command = Arguments::Command;

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

int Report(const absl::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "sluice: %s\n", std::string(status.message()).c_str());
  return ExitStatus(status);
}

// Until a run has a folder for them, only the messages of our own bugs are kept.
void StartLogging() {
  google::InitGoogleLogging("sluice");
  for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
    google::SetLogDestination(static_cast<google::LogSeverity>(severity), "");
  }
  FLAGS_logbufsecs = 0;
}

absl::Status CheckLaunchFlags(const Arguments& arguments, const Cluster& cluster) {
  if (!arguments.ranks || *arguments.ranks == cluster.size()) return absl::OkStatus();
  return Invalid("--nproc-per-node is ", *arguments.ranks,
                 ", but another launcher has made this process one of ", cluster.size(), " ranks");
}

// All ranks get the same error, so rank 0 alone tells it, unless it may be the one that died or is stuck.
bool Tells(int rank, const absl::Status& status) {
  if (rank != 1 || absl::IsInvalidArgument(status)) return rank == 0;
  return absl::IsDeadlineExceeded(status) || absl::StrContains(status.message(), "to rank 0");
}

absl::Status Work(const Arguments& arguments, const Cluster& cluster) {
  if (arguments.command == Command::kDoctor) return Doctor(arguments.doctor, cluster);
  if (arguments.command == Command::kRun) return RunJob(arguments.job, arguments.run, cluster);
  return BenchJob(arguments.job, arguments.data_only, cluster);
}

int RunRank(const Arguments& arguments) {
  std::signal(SIGPIPE, SIG_IGN);  // Losing the progress lines is no reason to lose the run.
  const Cluster cluster = Cluster::FromEnvironment();
  if (const absl::Status joined = cluster.status(); !joined.ok()) return Report(joined);
  absl::Status status = CheckLaunchFlags(arguments, cluster);
  if (status.ok()) status = Work(arguments, cluster);
  return Tells(cluster.rank(), status) ? Report(status) : ExitStatus(status);
}

// For a process that another launcher has made a rank already. Returns only if it fails.
absl::StatusOr<int> Become(std::vector<std::string> command) {
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  execvp(words[0], words.data());
  return Invalid("cannot run \"", command[0], "\": ", std::strerror(errno));
}

absl::StatusOr<std::string> OwnPath() {
  std::array<char, PATH_MAX> path{};
  const ssize_t length = readlink("/proc/self/exe", path.data(), path.size());
  if (length < 0) return Failed("cannot find this program's own file: /proc is not mounted");
  return std::string(path.data(), length);
}

absl::StatusOr<int> Execute(const std::vector<std::string>& words) {
  ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(words));
  LaunchOptions launch = {arguments.ranks.value_or(1), arguments.master_addr, arguments.master_port};
  switch (arguments.command) {
    case Command::kHelp:
      std::puts(Usage().c_str());
      return 0;
    case Command::kPlan:
      return Report(PlanJob(arguments.job, arguments.ranks, arguments.json));
    case Command::kLaunch:
      return IsLaunchedRank() ? Become(arguments.program) : Launch(launch, arguments.program);
    case Command::kInfer:
      return Report(InferJob(arguments.job, arguments.input, arguments.output));
    case Command::kBench:
      if (arguments.infer) return Report(BenchInference(arguments.job));
      break;
    case Command::kRun:
    case Command::kDoctor:
      break;
  }
  if (IsLaunchedRank()) return RunRank(arguments);
  ASSIGN_OR_RETURN(const int usual_ranks, arguments.command == Command::kDoctor
                                              ? RanksOfDoctor(arguments.doctor)
                                              : RanksOfJob(arguments.job));
  launch.nproc_per_node = arguments.ranks.value_or(usual_ranks);
  std::vector<std::string> command = words;
  ASSIGN_OR_RETURN(const std::string program, OwnPath());
  command.insert(command.begin(), program);
  return Launch(launch, command);
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  sluice::StartLogging();
  try {
    const absl::StatusOr<int> exit_status = sluice::Execute({argv + 1, argv + argc});
    return exit_status.ok() ? *exit_status : sluice::Report(exit_status.status());
  } catch (const std::bad_alloc&) {
    return sluice::Report(sluice::Failed("out of memory"));
  }
}
