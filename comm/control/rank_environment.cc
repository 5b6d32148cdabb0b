// Reads what our launcher, torchrun, mpirun and srun tell a process about its job.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "comm/control/launch_variables.h"
#include "comm/control/peers.h"
#include "core/backend/mesh.h"
#include "core/base/hash.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr int kMaxNumber = 1 << 24;
// Ports derived from a job's id lie below those that the kernel and torchrun hand out.
constexpr int kFirstDerivedPort = 15000;
constexpr int kDerivedPorts = 14000;

// The names under which one family of launchers describes a rank.
struct Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// Our own launcher's too.
constexpr Variables kTorchrun = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                                "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Variables kMpich = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
// Not SLURM_NTASKS: sbatch sets that too, but starts one process.
constexpr Variables kSlurm = {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                              "SLURM_STEP_TASKS_PER_NODE"};

bool IsSet(const char* name) { return !LaunchVariable(name).empty(); }

absl::StatusOr<int> Number(const char* name, int lowest, int highest) {
  int value = 0;
  if (absl::SimpleAtoi(LaunchVariable(name), &value) && value >= lowest && value <= highest) return value;
  return Invalid(name, " is \"", LaunchVariable(name), "\", but must be a whole number from ", lowest, " to ",
                 highest);
}

absl::Status RequireBeside(const char* name, const char* other) {
  if (IsSet(name)) return absl::OkStatus();
  return Invalid(other, " is ", LaunchVariable(other), ", so ", name, " must be set too");
}

// Under `srun --pty bash` the other tasks have ended at once. An interactive shell gives each command a
// process group of its own, where a script that is the task does not.
bool IsInSlurmShell() {
  const std::string_view task = LaunchVariable("SLURM_TASK_PID");
  return IsSet("SLURM_PTY_PORT") && LaunchVariable(kSlurm.rank) == "0" && task != absl::StrCat(getpid()) &&
         task != absl::StrCat(getpgrp());
}

// A single task of Slurm's or MPI's is no rank. The innermost launcher counts, since mpirun and torchrun may
// themselves run under Slurm.
const Variables* FindLauncher() {
  if (IsSet(kTorchrun.rank) || IsSet(kTorchrun.size)) return &kTorchrun;
  // `srun --mpi=pmi2` sets half of MPICH's variables.
  const bool pmi_of_slurm =
      !IsSet(kMpich.local_size) && LaunchVariable(kMpich.size) == LaunchVariable(kSlurm.size);
  for (const Variables* names : {&kOpenMpi, &kMpich, &kSlurm}) {
    if (!IsSet(names->size) || (names == &kMpich && pmi_of_slurm)) continue;
    return LaunchVariable(names->size) == "1" || (names == &kSlurm && IsInSlurmShell()) ? nullptr : names;
  }
  return nullptr;
}

// "gpu[03-05,9],cpu1" gives gpu03, and "rack[1-2]n[7,9]" gives rack1n7.
absl::StatusOr<std::string> FirstSlurmHost(const char* name) {
  std::string host;
  std::string_view rest = LaunchVariable(name);
  while (true) {
    const size_t end = rest.find_first_of("[], ");
    host += rest.substr(0, end);
    if ((end == std::string_view::npos || rest[end] == ',') && !host.empty()) return host;
    const size_t close = rest.find(']');
    if (close == std::string_view::npos || rest[end] != '[') break;
    const std::string_view ranges = rest.substr(end + 1, close - end - 1);
    const std::string_view first = ranges.substr(0, ranges.find_first_of("-,"));
    if (first.empty() || first.find_first_not_of("0123456789") != std::string_view::npos) break;
    host += first;
    rest.remove_prefix(close + 1);
  }
  return Invalid(name, " is \"", LaunchVariable(name),
                 "\", but must be a list of nodes like gpu[03-05,9]; or set MASTER_ADDR");
}

// "4(x2),3" says that two nodes have four tasks each, and the third has three.
absl::StatusOr<int> SlurmTasksOnThisNode(int size) {
  int node = 0;
  if (IsSet("SLURM_NODEID")) {
    ASSIGN_OR_RETURN(node, Number("SLURM_NODEID", 0, size - 1));
  }
  int skipped = node;
  for (const std::string_view group : absl::StrSplit(LaunchVariable(kSlurm.local_size), ',')) {
    const size_t open = group.find("(x");
    std::string_view repeat = open == std::string_view::npos ? "1)" : group.substr(open + 2);
    int tasks = 0;
    int nodes = 0;
    if (!absl::SimpleAtoi(group.substr(0, open), &tasks) || !absl::ConsumeSuffix(&repeat, ")") ||
        !absl::SimpleAtoi(repeat, &nodes) || tasks < 1 || tasks > size || nodes < 1) {
      break;
    }
    if (skipped < nodes) return tasks;
    skipped -= nodes;
  }
  return Invalid(kSlurm.local_size, " is \"", LaunchVariable(kSlurm.local_size),
                 "\", but must be like 4(x2),3 and give node ", node, " from 1 to ", size, " tasks");
}

absl::StatusOr<int> LocalSize(const Variables& names, int size) {
  if (IsSet(names.local_size)) {
    return &names == &kSlurm ? SlurmTasksOnThisNode(size) : Number(names.local_size, 1, size);
  }
  const std::string_view master = LaunchVariable("MASTER_ADDR");
  if (master.empty() || master == "localhost" || master == "::1" || master.starts_with("127.")) return size;
  // Those that start one rank on each host, as Kubernetes' operators do, say no more than this.
  if (IsSet(names.local_rank) && LaunchVariable(names.local_rank) != "0") {
    RETURN_IF_ERROR(RequireBeside(names.local_size, names.local_rank));
  }
  return 1;
}

// MPICH names no job, but the tasks on a host each have a socket to the same process.
std::string MpichProxy() {
  int fd = -1;
  ucred proxy{};
  socklen_t length = sizeof(proxy);
  const bool known = absl::SimpleAtoi(LaunchVariable("PMI_FD"), &fd) &&
                     getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 && proxy.pid > 0;
  return known ? absl::StrCat("mpich ", proxy.pid) : "";
}

// The same on all ranks, and different for another job. Empty if the launcher has nothing of the kind.
std::string JobId(const Variables& names, bool spans_hosts) {
  if (&names == &kOpenMpi && IsSet("PMIX_NAMESPACE"))
    return absl::StrCat("pmix ", LaunchVariable("PMIX_NAMESPACE"));
  if (&names == &kMpich && !spans_hosts && IsSet("PMI_FD")) return MpichProxy();
  if (&names == &kTorchrun && IsSet("TORCHELASTIC_RUN_ID") &&
      LaunchVariable("TORCHELASTIC_RUN_ID") != "none") {
    return absl::StrCat("torchrun ", LaunchVariable("TORCHELASTIC_RUN_ID"));
  }
  if (!IsSet("SLURM_JOB_ID")) return "";
  // Another launcher may use a step of its own for each node.
  return absl::StrCat("slurm ", LaunchVariable("SLURM_JOB_ID"), ".",
                      &names == &kSlurm ? LaunchVariable("SLURM_STEP_ID") : "");
}

absl::StatusOr<std::string> MasterAddress(const Variables& names, bool spans_hosts) {
  if (IsSet("MASTER_ADDR")) return std::string(LaunchVariable("MASTER_ADDR"));
  if (!spans_hosts) return "127.0.0.1";
  if (&names == &kSlurm) return FirstSlurmHost("SLURM_STEP_NODELIST");
  return Invalid(names.local_size, " is ", LaunchVariable(names.local_size), " and ", names.size, " is ",
                 LaunchVariable(names.size), ", so MASTER_ADDR must be set too, to the host of rank 0");
}

absl::StatusOr<int> MasterPort(const Variables& names, const std::string& job) {
  if (!IsSet("MASTER_PORT") && !job.empty())
    return kFirstDerivedPort + static_cast<int>(StableHash(job) % kDerivedPorts);
  RETURN_IF_ERROR(RequireBeside("MASTER_PORT", names.size));
  return Number("MASTER_PORT", 1, kMaxPort);
}

absl::Status ReadRendezvous(const Variables& names, RankEnvironment& environment) {
  const std::string job = JobId(names, environment.spans_hosts());
  ASSIGN_OR_RETURN(environment.master_addr, MasterAddress(names, environment.spans_hosts()));
  ASSIGN_OR_RETURN(environment.master_port, MasterPort(names, job));
  environment.master_port_is_taken = &names == &kTorchrun && IsSet("TORCHELASTIC_RUN_ID");
  environment.token_is_public = !IsSet("SLUICE_JOB_TOKEN");
  environment.token = environment.token_is_public ? job : LaunchVariable("SLUICE_JOB_TOKEN");
  if (&names == &kTorchrun) environment.node = LaunchVariable("GROUP_RANK");
  if (&names == &kSlurm) environment.node = LaunchVariable("SLURM_NODEID");
  // The other launchers end an attempt on all nodes before they begin the next.
  if (IsSet("SLUICE_RESTART")) {
    ASSIGN_OR_RETURN(environment.attempt, Number("SLUICE_RESTART", 0, kMaxNumber));
  }
  if (IsSet("SLUICE_LISTEN_FD")) {
    ASSIGN_OR_RETURN(environment.listen_fd, Number("SLUICE_LISTEN_FD", 0, kMaxNumber));
  }
  if (IsSet("SLUICE_JOIN_TIMEOUT")) {
    ASSIGN_OR_RETURN(const int seconds, Number("SLUICE_JOIN_TIMEOUT", 1, kMaxNumber));
    environment.join_timeout = std::chrono::seconds(seconds);
  }
  return absl::OkStatus();
}

}  // namespace

bool IsLaunchedRank() { return FindLauncher() != nullptr; }

bool IsSlurmTaskOfWholeNode() {
  return FindLauncher() == &kSlurm &&
         LaunchVariable(kSlurm.local_size) == absl::StrCat("1(x", LaunchVariable(kSlurm.size), ")");
}

absl::StatusOr<RankEnvironment> ReadRankEnvironment() {
  RankEnvironment environment;
  const Variables* names = FindLauncher();
  if (names == nullptr) return environment;

  RETURN_IF_ERROR(RequireBeside(names->size, names->rank));
  RETURN_IF_ERROR(RequireBeside(names->rank, names->size));
  ASSIGN_OR_RETURN(environment.size, Number(names->size, 1, kMaxRanks));
  ASSIGN_OR_RETURN(environment.rank, Number(names->rank, 0, environment.size - 1));
  ASSIGN_OR_RETURN(environment.local_size, LocalSize(*names, environment.size));
  environment.local_rank = environment.rank % environment.local_size;
  if (IsSet(names->local_rank)) {
    ASSIGN_OR_RETURN(environment.local_rank, Number(names->local_rank, 0, environment.local_size - 1));
  }
  if (environment.size > 1) RETURN_IF_ERROR(ReadRendezvous(*names, environment));
  return environment;
}

}  // namespace sluice
