#include "tools/cli/rank.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/no_destructor.h"
#include "comm/control/launch_variables.h"
#include "comm/control/peers.h"
#include "core/base/status.h"
#include "job/config/job_file.h"
#include "job/ranks/cluster_state.h"
#include "job/train/interruption.h"
#include "tools/cli/version.h"
#include "tools/launch/exit_status.h"
#include "tools/launch/launcher.h"

namespace sluice {
namespace {

using Command = Arguments::Command;

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  return absl::IsInvalidArgument(status) ? kExitInvalid : kExitFailed;
}

// With the flags that stand for variables.
absl::StatusOr<RankEnvironment> ReadEnvironmentWith(const LaunchOptions& flags) {
  if (flags.master_addr) setenv("MASTER_ADDR", flags.master_addr->c_str(), /*replace=*/1);
  if (flags.master_port) setenv("MASTER_PORT", absl::StrCat(*flags.master_port).c_str(), /*replace=*/1);
  if (flags.job_token) setenv("SLUICE_JOB_TOKEN", flags.job_token->c_str(), /*replace=*/1);
  return ReadRankEnvironment();
}

absl::Status RefuseUnless(bool harmless, std::string_view flag, int value,
                          const RankEnvironment& environment) {
  if (harmless) return absl::OkStatus();
  return Invalid(flag, " is ", value, ", but another launcher has made this process number ",
                 environment.rank, " of ", environment.size, "; leave the flag out");
}

// Our launcher keeps its flags to itself, so these were given under another. They take effect or are refused.
absl::Status ApplyLaunchFlags(const Arguments& arguments) {
  const LaunchOptions& flags = arguments.launch;
  ASSIGN_OR_RETURN(const RankEnvironment environment, ReadEnvironmentWith(flags));
  const auto agree = [&](std::string_view flag, int value, int harmless) {
    return RefuseUnless(value == harmless, flag, value, environment);
  };
  const LaunchOptions usual;
  RETURN_IF_ERROR(agree("--nnodes", flags.nnodes, usual.nnodes));
  RETURN_IF_ERROR(agree("--node-rank", flags.node_rank, usual.node_rank));
  RETURN_IF_ERROR(agree("--max-restarts", flags.max_restarts, usual.max_restarts));
  RETURN_IF_ERROR(agree("--shutdown-timeout", flags.shutdown_timeout, usual.shutdown_timeout));
  return agree("--nproc-per-node", arguments.ranks.value_or(environment.local_size), environment.local_size);
}

// Before the first wait for another rank. Whatever is wrong with the file is reported when the work reads it.
void AdoptTimeout(const JobOptions& options, const Cluster& cluster) {
  const absl::StatusOr<JobFile> file =
      JobFile::Read(options.path, options.overrides, JobFile::Use::kInference);
  if (file.ok() && file->job.has_timeout()) StateOf(cluster).peers->SetTimeout(file->job.timeout());
}

absl::Status Work(const Arguments& arguments, const Cluster& cluster, int& signal) {
  if (arguments.command == Command::kDoctor) return Doctor(arguments.doctor, kVersion, cluster);
  if (arguments.generates)
    return (arguments.command == Command::kBench ? BenchGeneration : GenerateText)(
        arguments.job, arguments.generation, cluster);
  if (arguments.command == Command::kBench)
    return BenchJob(arguments.job, arguments.data_only, cluster, arguments.profile);
  // No sooner: a rank that waits for others to join has nothing to save, and should just end. And for good,
  // since the signal may come again from the launcher.
  static const absl::NoDestructor<SavingOnSignals> kSaving;
  RunOptions run = arguments.run;
  AddLaunches(run);
  return RunJob(arguments.job, run, cluster, &signal);
}

// All ranks get the same error, so the first on each node tells it. Rank 1 does too if rank 0 may be the one
// that died or is stuck.
bool Tells(const Cluster& cluster, const absl::Status& status) {
  if (StateOf(cluster).local_rank == 0) return true;
  if (cluster.rank() != 1 || absl::IsInvalidArgument(status)) return false;
  return absl::IsDeadlineExceeded(status) || CauseOf(status) == Cause{Cause::Kind::kLostRank, 0};
}

}  // namespace

int Report(const absl::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "sluice: %s\n", std::string(status.message()).c_str());
  return ExitStatus(status);
}

absl::Status CheckPrinted(const absl::Status& status) {
  if (!status.ok() || (std::fflush(stdout) == 0 && std::ferror(stdout) == 0)) return status;
  return Failed("cannot write to stdout");
}

absl::StatusOr<int> RunRank(const Arguments& arguments) {
  std::signal(SIGPIPE, SIG_IGN);  // Losing the progress lines is no reason to lose the run.
  RETURN_IF_ERROR(ApplyLaunchFlags(arguments));
  const Cluster cluster = Cluster::FromEnvironment();
  RETURN_IF_ERROR(cluster.status());
  if (cluster.size() > 1 && arguments.command != Command::kDoctor) AdoptTimeout(arguments.job, cluster);
  int signal = 0;
  absl::Status status = Work(arguments, cluster, signal);
  if (arguments.command != Command::kRun) status = CheckPrinted(status);
  if (status.ok()) return signal == 0 ? 0 : kExitSignalBase + signal;
  if (Tells(cluster, status)) Report(status);
  const bool diverged = absl::IsOutOfRange(status);
  return diverged && !LaunchVariable("SLUICE_LAUNCH_ID").empty() ? kExitWouldRepeat : ExitStatus(status);
}

bool StaysRank(int ranks_on_node) {
  return IsLaunchedRank() && !(IsSlurmTaskOfWholeNode() && ranks_on_node > 1);
}

absl::StatusOr<int> LaunchRanks(LaunchOptions options, const std::vector<std::string>& command) {
  if (!IsSlurmTaskOfWholeNode()) return Launch(options, command);
  ASSIGN_OR_RETURN(const RankEnvironment task, ReadEnvironmentWith(options));
  RETURN_IF_ERROR(
      RefuseUnless(options.nnodes == 1 || options.nnodes == task.size, "--nnodes", options.nnodes, task));
  RETURN_IF_ERROR(RefuseUnless(options.node_rank == 0 || options.node_rank == task.rank, "--node-rank",
                               options.node_rank, task));
  options.nnodes = task.size;
  options.node_rank = task.rank;
  options.master_addr = task.master_addr;
  options.master_port = task.master_port;
  options.job_token = task.token;
  return Launch(options, command);
}

absl::Status BecomeProgram(const Arguments& arguments) {
  RETURN_IF_ERROR(ApplyLaunchFlags(arguments));
  std::vector<std::string> command = arguments.program;
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  execvp(words[0], words.data());
  return Invalid("cannot run \"", command[0], "\": ", std::strerror(errno));
}

}  // namespace sluice
