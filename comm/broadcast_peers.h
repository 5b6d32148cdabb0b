// Peers on top of any channel that brings each frame to all ranks.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/connection.h"
#include "core/communicator.h"

namespace sluice {

Frame FailureFrame(int rank, const absl::Status& status);
absl::Status FailureIn(const Frame& frame);

class BroadcastPeers : public Peers {
 public:
  BroadcastPeers(int rank, int size) : rank_(rank), inboxes_(size) {}

  int rank() const final { return rank_; }
  int size() const final { return static_cast<int>(inboxes_.size()); }
  absl::StatusOr<std::vector<std::string>> AllGather(const std::string& message) final;
  void Fail(const absl::Status& status) final;
  absl::Status status() const final;

  // The first rank that said goodbye.
  std::optional<int> departed() const;

 protected:
  // Brings the frame to every rank's Deliver, this rank's too. A frame must not overtake one that its sender
  // had seen, or a failure could hide the result of the AllGather that preceded it.
  virtual void Broadcast(const Frame& frame) = 0;
  void Deliver(const Frame& frame);

 private:
  struct Inbox {
    std::deque<std::string> messages;
    bool closed = false;
  };

  const int rank_;
  mutable std::mutex mutex_;
  std::condition_variable delivered_;
  std::vector<Inbox> inboxes_;  // By sender.
  absl::Status failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<int> departed_ = -1;
};

// Tells one wait in a collective when to give up.
class PeerWatch {
 public:
  explicit PeerWatch(Peers& peers) : peers_(peers) {}

  // The job's failure. Fails the job if the wait goes on long after some rank has left.
  absl::Status Check();

 private:
  Peers& peers_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
};

// Fails the job, and returns whichever failure came first.
absl::Status FailJob(Peers& peers, const absl::Status& status);

}  // namespace sluice
