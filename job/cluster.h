#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// This process's place among a job's ranks. Copies share one connection.
class Cluster {
 public:
  // One rank, alone.
  Cluster();
  // Joins the ranks that RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT describe, as
  // `sluice launch` sets them; without them, one rank. Compile reports a failure to join. The
  // connection lasts until the process exits, and later calls share it.
  static Cluster FromEnvironment();
  // CPU ranks within this process, each for a thread of its own.
  static std::vector<Cluster> InProcess(int ranks);

  int rank() const;
  int size() const;

  // Why the ranks could not meet, or the first failure on any of them since.
  absl::Status status() const;
  // Stops every rank with this error.
  void Fail(const absl::Status& status) const;
  // Waits for all ranks, and returns to each the error of the lowest rank that passed one.
  absl::Status Agree(const absl::Status& status) const;

  struct State;  // The engine's own.

 private:
  friend State& StateOf(const Cluster& cluster);
  explicit Cluster(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace sluice
