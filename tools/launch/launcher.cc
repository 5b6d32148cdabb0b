#include "tools/launch/launcher.h"

#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "comm/control/launch_variables.h"
#include "core/backend/mesh.h"
#include "core/base/status.h"
#include "tools/launch/master_socket.h"
#include "tools/launch/rank_processes.h"

namespace sluice {
namespace {

using Variables = std::map<std::string, std::string>;

constexpr int kMaxRanksPerHost = 512;
constexpr int kPortAcrossNodes = 29500;  // As torchrun's.
// Tens of microseconds. By default OpenMP's threads spin for milliseconds after each parallel region, on
// cores that loading and communication need.
constexpr std::string_view kOpenMpSpins = "2000";

std::string GivenToken(const LaunchOptions& options) {
  return options.job_token.value_or(std::string(LaunchVariable("SLUICE_JOB_TOKEN")));
}

absl::Status ValidateAcrossNodes(const LaunchOptions& options) {
  const std::string needs = absl::StrCat("--nnodes ", options.nnodes, " needs ");
  if (options.nnodes > kMaxRanks / options.nproc_per_node) {
    return Invalid("--nnodes ", options.nnodes, " with --nproc-per-node ", options.nproc_per_node,
                   " makes more than the limit of ", kMaxRanks, " ranks");
  }
  if (!options.master_addr) return Invalid(needs, "--master-addr, the address of node 0");
  if (options.master_port == 0) return Invalid(needs, "a --master-port that all nodes know, not 0");
  if (!GivenToken(options).empty()) return absl::OkStatus();
  return Invalid(needs,
                 "a job token, to keep other jobs out: make one with `openssl rand -hex 16`, and give it ",
                 "to every node in SLUICE_JOB_TOKEN or with --job-token");
}

absl::Status Validate(const LaunchOptions& options, const std::vector<std::string>& command) {
  if (command.empty()) return Invalid("no program to launch");
  if (options.nproc_per_node < 1 || options.nproc_per_node > kMaxRanksPerHost) {
    return Invalid("--nproc-per-node is ", options.nproc_per_node, ", but must be from 1 to ",
                   kMaxRanksPerHost);
  }
  if (const int port = options.master_port.value_or(0); port < 0 || port > kMaxPort) {
    return Invalid("--master-port is ", port, ", but must be from 1 to ", kMaxPort, ", or 0 for a free one");
  }
  if (options.node_rank < 0 || options.node_rank >= options.nnodes) {
    return Invalid("--node-rank is ", options.node_rank, ", but must be less than --nnodes, which is ",
                   options.nnodes);
  }
  if (options.nnodes > 1) return ValidateAcrossNodes(options);
  return options.master_addr ? CheckNamesThisHost(*options.master_addr) : absl::OkStatus();
}

absl::StatusOr<std::string> RandomName() {
  std::array<char, 16> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return Failed("cannot get random bytes: ", std::strerror(errno));
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

// Those that are the same for all ranks and attempts.
absl::StatusOr<Variables> CommonVariables(const LaunchOptions& options) {
  Variables variables = {
      {"WORLD_SIZE", absl::StrCat(options.nnodes * options.nproc_per_node)},
      {"LOCAL_WORLD_SIZE", absl::StrCat(options.nproc_per_node)},
      {"GROUP_RANK", absl::StrCat(options.node_rank)},
      {"MASTER_ADDR", options.master_addr.value_or("127.0.0.1")},
      {"SLUICE_JOB_TOKEN", GivenToken(options)},
  };
  if (GivenToken(options).empty()) {
    ASSIGN_OR_RETURN(variables["SLUICE_JOB_TOKEN"], RandomName());
  }
  if (options.max_restarts > 0) {
    ASSIGN_OR_RETURN(variables["SLUICE_LAUNCH_ID"], RandomName());
  }
  if (LaunchVariable("GOMP_SPINCOUNT").empty() && LaunchVariable("OMP_WAIT_POLICY").empty()) {
    variables["GOMP_SPINCOUNT"] = kOpenMpSpins;
  }
  return variables;
}

absl::Status StartRanks(const LaunchOptions& options, const std::vector<std::string>& command,
                        Variables variables, RankProcesses& ranks) {
  // One rank alone needs no network, not even loopback. Across nodes the port is known, and rank 0 opens it.
  MasterSocket master = {.fd = -1, .port = 0};
  if (options.nnodes > 1) {
    master.port = options.master_port.value_or(kPortAcrossNodes);
  } else if (options.nproc_per_node > 1 || options.master_port) {
    ASSIGN_OR_RETURN(master, OpenMasterSocket(options.master_port.value_or(0)));
  }
  const absl::Cleanup close_master = [&] {
    if (master.fd >= 0) close(master.fd);
  };
  variables["MASTER_PORT"] = absl::StrCat(master.port);
  for (int local_rank = 0; local_rank < options.nproc_per_node; ++local_rank) {
    const int rank = options.node_rank * options.nproc_per_node + local_rank;
    const int fd = rank == 0 ? master.fd : -1;
    variables["RANK"] = absl::StrCat(rank);
    variables["LOCAL_RANK"] = absl::StrCat(local_rank);
    variables["SLUICE_LISTEN_FD"] = fd < 0 ? "" : absl::StrCat(fd);
    RETURN_IF_ERROR(ranks.Start(rank, command, variables, fd));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> Launch(const LaunchOptions& options, const std::vector<std::string>& command) {
  RETURN_IF_ERROR(Validate(options, command));
  ASSIGN_OR_RETURN(Variables variables, CommonVariables(options));
  for (int restarts = 0;; ++restarts) {
    variables["SLUICE_RESTART"] = absl::StrCat(restarts);
    RankProcesses ranks(std::chrono::seconds(options.shutdown_timeout), options.usr1_stops);
    RETURN_IF_ERROR(StartRanks(options, command, variables, ranks));
    const RankProcesses::Outcome outcome = ranks.Supervise();
    if (!outcome.worth_restarting || options.max_restarts == 0) return outcome.exit_status;
    if (restarts == options.max_restarts) {
      std::fprintf(stderr, "sluice: the ranks ended with status %d, and --max-restarts %d is used up\n",
                   outcome.exit_status, options.max_restarts);
      return outcome.exit_status;
    }
    std::fprintf(stderr, "sluice: the ranks ended with status %d; restart %d of %d\n", outcome.exit_status,
                 restarts + 1, options.max_restarts);
  }
}

}  // namespace sluice
