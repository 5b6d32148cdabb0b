// Collectives on host memory. All ranks create theirs together, from the thread that calls AllGather.
// AllReduce may then come from one other thread, and blocks until it is done; an error in it fails the job.
// Destroying a communicator waits for no other rank.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "core/communicator.h"

namespace sluice {

// For JoinPeers. Loads UCC on first use, so a one-rank job should do without.
absl::StatusOr<std::unique_ptr<Communicator>> CreateUccCommunicator(Peers& peers);

// For InProcessPeers. Sums in rank order.
absl::StatusOr<std::unique_ptr<Communicator>> CreateInProcessCommunicator(Peers& peers);

}  // namespace sluice
