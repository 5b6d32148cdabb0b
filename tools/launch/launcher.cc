#include "tools/launch/launcher.h"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "core/status.h"
#include "tools/launch/master_socket.h"
#include "tools/launch/rank_processes.h"

namespace sluice {
namespace {

constexpr int kMaxRanksPerHost = 512;
constexpr int kMaxPort = 65535;
// Tens of microseconds. By default OpenMP's threads spin for milliseconds after each parallel region, on
// cores that loading and communication need.
constexpr std::string_view kOpenMpSpins = "2000";

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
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
  return options.master_addr ? CheckNamesThisHost(*options.master_addr) : absl::OkStatus();
}

absl::StatusOr<std::string> NewToken() {
  std::array<char, 16> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return Failed("cannot make a job token: ", std::strerror(errno));
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

absl::Status StartRanks(const LaunchOptions& options, const std::vector<std::string>& command,
                        RankProcesses& ranks) {
  // One rank alone needs no network, not even loopback.
  MasterSocket master = {.fd = -1, .port = 0};
  if (options.nproc_per_node > 1 || options.master_port) {
    ASSIGN_OR_RETURN(master, OpenMasterSocket(options.master_port.value_or(0)));
  }
  const absl::Cleanup close_master = [&] {
    if (master.fd >= 0) close(master.fd);
  };
  std::map<std::string, std::string> variables = {
      {"WORLD_SIZE", absl::StrCat(options.nproc_per_node)},
      {"LOCAL_WORLD_SIZE", absl::StrCat(options.nproc_per_node)},
      {"GROUP_RANK", "0"},
      {"MASTER_ADDR", options.master_addr.value_or("127.0.0.1")},
      {"MASTER_PORT", absl::StrCat(master.port)},
  };
  ASSIGN_OR_RETURN(variables["SLUICE_JOB_TOKEN"], NewToken());
  if (Variable("GOMP_SPINCOUNT").empty() && Variable("OMP_WAIT_POLICY").empty()) {
    variables["GOMP_SPINCOUNT"] = kOpenMpSpins;
  }
  for (int rank = 0; rank < options.nproc_per_node; ++rank) {
    const int fd = rank == 0 ? master.fd : -1;
    variables["RANK"] = variables["LOCAL_RANK"] = absl::StrCat(rank);
    variables["SLUICE_LISTEN_FD"] = fd < 0 ? "" : absl::StrCat(fd);
    RETURN_IF_ERROR(ranks.Start(command, variables, fd));
  }
  return absl::OkStatus();
}

}  // namespace

bool IsLaunchedRank() {
  if (!Variable("RANK").empty() || !Variable("WORLD_SIZE").empty()) return true;
  // A single task of Slurm's or MPI's is free to start ranks of its own.
  return std::ranges::any_of(
      std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"},
      [](const char* name) { return !Variable(name).empty() && Variable(name) != "1"; });
}

absl::StatusOr<int> Launch(const LaunchOptions& options, const std::vector<std::string>& command) {
  RETURN_IF_ERROR(Validate(options, command));
  RankProcesses ranks;
  RETURN_IF_ERROR(StartRanks(options, command, ranks));
  return ranks.Supervise();
}

}  // namespace sluice
