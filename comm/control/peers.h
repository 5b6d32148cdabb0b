// How a process learns its rank and meets the others.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/communicator.h"

namespace sluice {

struct RankEnvironment {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
  std::string node;  // The launcher's name or number for this rank's node. If empty, the host's name serves.
  std::string master_addr;
  int master_port = 0;
  // The launcher keeps master_port for a store of its own, so the ranks meet on one of MeetingPorts.
  bool master_port_is_taken = false;
  std::string token;             // The job's secret, required across hosts.
  bool token_is_public = false;  // It is empty, or follows from the job's id.
  int attempt = 0;     // How often the job has been restarted. Ranks of different attempts do not meet.
  int listen_fd = -1;  // The launcher's socket on master_port, which rank 0 inherits.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(2);

  bool spans_hosts() const { return local_size < size; }
};

// From RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or what Slurm and MPI
// set in place of the first four. With none of them, one rank. docs/launcher.md has the details.
absl::StatusOr<RankEnvironment> ReadRankEnvironment();

// Whether a launcher (ours, torchrun, Slurm, MPI) has already made this process one rank of a job.
bool IsLaunchedRank();
// Whether that launcher is srun, with one task on each node. Such a task may start its node's ranks instead.
bool IsSlurmTaskOfWholeNode();

// Waits until all ranks have called it. One rank alone opens no socket and starts no thread.
absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const RankEnvironment& environment);

// Where rank 0 may be listening, in the order in which it tries them.
std::vector<int> MeetingPorts(const RankEnvironment& environment);

// The largest n such that, with the ranks cut into runs of n, no run has ranks of two nodes.
int RanksPerHost(const Peers& peers);
inline bool SpansHosts(const Peers& peers) { return RanksPerHost(peers) < peers.size(); }

// Ranks within this process, each for a thread of its own.
std::vector<std::unique_ptr<Peers>> InProcessPeers(int ranks);

}  // namespace sluice
