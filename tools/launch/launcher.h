// Starts a job's ranks on this host, stops them all when one fails, and perhaps starts them again.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct LaunchOptions {
  int nproc_per_node = 1;
  int nnodes = 1;
  int node_rank = 0;
  std::optional<std::string> master_addr;  // Node 0. Required across nodes.
  std::optional<int> master_port;          // By default a free one, or 29500 across nodes.
  std::optional<std::string> job_token;    // By default SLUICE_JOB_TOKEN, or on one node a random one.
  int max_restarts = 0;
  int shutdown_timeout = 300;  // The seconds that ranks have to save and exit, once asked to.
  bool usr1_stops = false;     // Whether SIGUSR1 asks for that as SIGTERM does, or is only passed on.

  bool operator==(const LaunchOptions&) const = default;
};

// Runs `command` (a program, found as a shell would, and its arguments) once for each rank, and returns the
// status to exit with; whatever needed saying about it is on stderr by then. An error means that no rank is
// running, and has not been printed. Call it from the main thread of a process that has no other threads.
absl::StatusOr<int> Launch(const LaunchOptions& options, const std::vector<std::string>& command);

}  // namespace sluice
