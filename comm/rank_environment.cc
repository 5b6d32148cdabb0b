#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "comm/peers.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr int kMaxRanks = 1 << 16;
constexpr int kMaxPort = 65535;
constexpr int kMaxNumber = 1 << 24;

// The names under which one family of launchers describes a rank.
struct Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Variables kTorchrun = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr std::array<Variables, 3> kClusterLaunchers = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    // Not SLURM_NTASKS: sbatch sets that too, but starts one process.
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
}};

std::string_view Text(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool IsSet(const char* name) { return !Text(name).empty(); }

absl::StatusOr<int> Number(const char* name, int lowest, int highest) {
  int value = 0;
  if (absl::SimpleAtoi(Text(name), &value) && value >= lowest && value <= highest) return value;
  return Invalid(name, " is \"", Text(name), "\", but must be a whole number from ", lowest, " to ", highest);
}

absl::Status RequireBeside(const char* name, const char* other) {
  if (IsSet(name)) return absl::OkStatus();
  return Invalid(other, " is ", Text(other), ", so ", name, " must be set too");
}

const Variables* FindLauncher() {
  if (IsSet(kTorchrun.rank) || IsSet(kTorchrun.size)) return &kTorchrun;
  for (const Variables& names : kClusterLaunchers) {
    if (IsSet(names.size) && Text(names.size) != "1") return &names;
  }
  return nullptr;
}

absl::Status RequireOneHost(const Variables& names) {
  constexpr std::string_view kRule = ", but all ranks must run on one host";
  if (IsSet(names.local_size)) {
    if (Text(names.local_size) == Text(names.size)) return absl::OkStatus();
    return Invalid(names.local_size, " is ", Text(names.local_size), " and ", names.size, " is ",
                   Text(names.size), kRule);
  }
  const std::string_view master = Text("MASTER_ADDR");
  if (master == "localhost" || master == "::1" || master.starts_with("127.")) return absl::OkStatus();
  return Invalid("MASTER_ADDR is ", master, kRule, ": use 127.0.0.1, or set ", names.local_size, " to ",
                 Text(names.size));
}

absl::Status ReadRendezvous(const Variables& names, RankEnvironment& environment) {
  RETURN_IF_ERROR(RequireBeside("MASTER_ADDR", names.size));
  RETURN_IF_ERROR(RequireBeside("MASTER_PORT", names.size));
  RETURN_IF_ERROR(RequireOneHost(names));
  environment.master_addr = Text("MASTER_ADDR");
  ASSIGN_OR_RETURN(environment.master_port, Number("MASTER_PORT", 1, kMaxPort));
  environment.token = Text("SLUICE_JOB_TOKEN");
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

absl::StatusOr<RankEnvironment> ReadRankEnvironment() {
  RankEnvironment environment;
  const Variables* names = FindLauncher();
  if (names == nullptr) return environment;

  RETURN_IF_ERROR(RequireBeside(names->size, names->rank));
  RETURN_IF_ERROR(RequireBeside(names->rank, names->size));
  ASSIGN_OR_RETURN(environment.size, Number(names->size, 1, kMaxRanks));
  ASSIGN_OR_RETURN(environment.rank, Number(names->rank, 0, environment.size - 1));
  environment.local_size = environment.size;
  environment.local_rank = environment.rank;
  if (IsSet(names->local_rank)) {
    ASSIGN_OR_RETURN(environment.local_rank, Number(names->local_rank, 0, environment.size - 1));
  }
  if (environment.size > 1) RETURN_IF_ERROR(ReadRendezvous(*names, environment));
  return environment;
}

}  // namespace sluice
