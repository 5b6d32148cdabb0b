// How a rank finds rank 0, and how each shows the other that it knows the job's token without sending it.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "comm/control/connection.h"
#include "comm/control/peers.h"

namespace sluice {

// With a new nonce.
Hello HelloOf(const RankEnvironment& environment);
// "within 120 s (SLUICE_JOIN_TIMEOUT)"
std::string WithinJoinTimeout(const RankEnvironment& environment);

// Calls until rank 0 of this job has welcomed this rank.
absl::StatusOr<Connection> CallRankZero(const RankEnvironment& environment);

// Rank 0's listening socket, and the callers who have yet to prove the token. Not thread-safe.
class Reception {
 public:
  // A caller that has proved it. It calls again if it is hung up on before Welcome.
  struct Guest {
    Connection connection;
    Hello hello;
  };

  static absl::StatusOr<Reception> Open(const RankEnvironment& environment);

  // What to wait for before calling Progress again.
  void AddInterests(std::vector<pollfd>& interests) const;
  // Does a bounded amount of what can be done without waiting.
  std::vector<Guest> Progress();
  void Welcome(Guest& guest) const;
  // Once it is known at which of this host's addresses the ranks call.
  void ListenOnlyAt(const std::string& address);

 private:
  struct Stranger {
    Connection connection;
    std::string nonce;
    Deadline deadline;
  };

  Reception(RankEnvironment environment, Descriptor listener)
      : environment_(std::move(environment)), listener_(std::move(listener)) {}

  RankEnvironment environment_;
  Descriptor listener_;
  std::deque<Stranger> strangers_;
};

}  // namespace sluice
