// Chooses a rank's device, and the communicator that goes with it.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/backend/communicator.h"
#include "core/backend/device.h"
#include "job/cluster.h"
#include "job/record/job_spec.h"

namespace sluice {

struct Backend {
  std::unique_ptr<Device> device;
  // All ranks call it together.
  absl::StatusOr<std::unique_ptr<Communicator>> (*create_communicator)(Peers&, Device&) = nullptr;
};

// For each of the ranks that share this one's cores.
int CpuThreads(const JobSpec& spec, int local_ranks);

// All ranks call it together. Each GPU rank gets a GPU of its own. CPU ranks take the narrowest vector code
// and the fewest threads that any of them would have.
absl::StatusOr<Backend> OpenBackend(const JobSpec& spec, const Cluster& cluster);

// The Target that `ranks` ranks on this host would have. Needs no device.
absl::StatusOr<std::unique_ptr<Target>> TargetFor(const JobSpec& spec, int ranks);

// What a rank's speed depends on, fit for a file's name: "cpu-avx2-2-threads" or "cuda".
std::string DeviceKey(const JobSpec& spec, const Target& target, int local_ranks);

}  // namespace sluice
