// Starts a job's ranks on this host, and stops them all when one fails.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct LaunchOptions {
  int nproc_per_node = 1;
  std::optional<std::string> master_addr;  // Must name this host.
  std::optional<int> master_port;          // A free one by default.
};

// Whether a launcher (ours, torchrun, Slurm, MPI) has already made this process one rank of a job.
bool IsLaunchedRank();

// Runs `command` (a program, found as a shell would, and its arguments) once for each rank, and returns the
// status to exit with; whatever needed saying about it is on stderr by then. An error means that no rank is
// running and nothing was printed. Call it from the main thread of a process that has no other threads.
absl::StatusOr<int> Launch(const LaunchOptions& options, const std::vector<std::string>& command);

}  // namespace sluice
