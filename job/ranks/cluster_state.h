#pragma once

#include <memory>

#include "absl/status/status.h"
#include "core/backend/communicator.h"
#include "job/cluster.h"

namespace sluice {

struct Cluster::State {
  // Never null: after a failure to join, one rank alone that holds the error.
  std::unique_ptr<Peers> peers;
  int local_rank = 0;
  int local_size = 1;
  bool in_process = false;
};

inline Cluster::State& StateOf(const Cluster& cluster) { return *cluster.state_; }

// Cluster::Agree, for a thread that talks beside the main one.
absl::Status AgreeOn(Peers::Channel channel, const Cluster& cluster, const absl::Status& status);

// By how many to divide AvailableCores. A launcher may have bound each rank to cores of its own already.
int RanksSharingCores(const Cluster& cluster);

}  // namespace sluice
