// How a process learns its rank and meets the others.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/communicator.h"

namespace sluice {

struct RankEnvironment {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
  std::string master_addr;
  int master_port = 0;
  std::string token;   // A rank that shows another belongs to another job.
  int listen_fd = -1;  // The launcher's socket on master_port, which rank 0 inherits.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(2);
};

// From RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or what Slurm and MPI
// set in place of the first four. With none of them, one rank. docs/launcher.md has the details.
absl::StatusOr<RankEnvironment> ReadRankEnvironment();

// Waits until all ranks have called it. One rank alone opens no socket and starts no thread.
absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const RankEnvironment& environment);

// Ranks within this process, each for a thread of its own.
std::vector<std::unique_ptr<Peers>> InProcessPeers(int ranks);

}  // namespace sluice
