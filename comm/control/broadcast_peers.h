// Peers on top of any channel that brings each frame to all ranks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "comm/control/frame.h"
#include "comm/control/peer_watch.h"
#include "core/backend/communicator.h"

namespace sluice {

class BroadcastPeers : public Peers {
 public:
  BroadcastPeers(int rank, int size) : rank_(rank), inboxes_(size) {}

  int rank() const final { return rank_; }
  int size() const final { return static_cast<int>(inboxes_.size()); }
  absl::StatusOr<std::vector<std::string>> AllGatherOn(Channel channel, const std::string& message) final;
  bool IsCalled(Channel channel) const final;
  bool HasLeft(int rank) const final { return inboxes_[rank].closed; }
  void SetTimeout(double seconds) override { timeout_seconds_ = seconds; }
  double timeout_seconds() const final { return timeout_seconds_; }
  void Fail(const absl::Status& status) final;
  absl::Status status() const final;

 protected:
  // Brings the frame to every rank's Deliver, this rank's too. A frame must not overtake one that its sender
  // had seen, or a failure could hide the result of the AllGather that preceded it.
  virtual void Broadcast(const Frame& frame) = 0;
  void Deliver(const Frame& frame);
  // All but this rank's own, which it has had.
  void Deliver(Channel channel, Messages messages);

  Seconds timeout() const { return Seconds(timeout_seconds_); }

 private:
  struct Inbox {
    std::map<Channel, std::list<std::string>> messages;
    std::atomic<bool> closed = false;
  };

  const int rank_;
  mutable std::mutex mutex_;
  std::condition_variable delivered_;
  std::vector<Inbox> inboxes_;  // By sender.
  absl::Status failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<double> timeout_seconds_ = kDefaultTimeoutSeconds;
};

}  // namespace sluice
