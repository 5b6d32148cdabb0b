// Ranks that are threads of one process.
#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/control/broadcast_peers.h"
#include "comm/control/peers.h"
#include "comm/cpu/cpu_communicators.h"
#include "core/base/status.h"

namespace sluice {
namespace {

// Where the ranks of one communicator meet.
struct Meeting {
  struct Seat {
    std::vector<Message> unmatched;  // Their peers are ranks.
    std::condition_variable emptied;
  };

  explicit Meeting(int ranks) : seats(ranks) {}

  std::mutex mutex;
  std::vector<Seat> seats;
};

class ThreadPeers;

struct Group {
  std::mutex mutex;
  std::vector<ThreadPeers*> members;
  std::shared_ptr<Meeting> meeting;  // Of the newest communicator.
};

class ThreadPeers final : public BroadcastPeers {
 public:
  ThreadPeers(int rank, int size, std::shared_ptr<Group> group)
      : BroadcastPeers(rank, size), group_(std::move(group)) {
    group_->members.push_back(this);
  }

  ~ThreadPeers() override {
    Broadcast({Frame::Type::kGoodbye, rank()});
    const std::lock_guard lock(group_->mutex);
    std::erase(group_->members, this);
  }

  absl::StatusOr<std::shared_ptr<Meeting>> NewMeeting() {
    // The first AllGather shows that all have taken the previous one; the second publishes this one.
    RETURN_IF_ERROR(AllGather("").status());
    if (rank() == 0) group_->meeting = std::make_shared<Meeting>(size());
    RETURN_IF_ERROR(AllGather("").status());
    return group_->meeting;
  }

 private:
  void Broadcast(const Frame& frame) override {
    const std::lock_guard lock(group_->mutex);
    for (ThreadPeers* member : group_->members) member->Deliver(frame);
  }

  std::shared_ptr<Group> group_;
};

// Of a send and its receive, the one that comes second makes the copy.
class ThreadCommunicator final : public HostCommunicator {
 public:
  ThreadCommunicator(Peers& peers, std::shared_ptr<Meeting> meeting)
      : HostCommunicator(peers), meeting_(std::move(meeting)), seat_(meeting_->seats[peers.rank()]) {}

 private:
  absl::Status Open(size_t most_messages) override {
    const std::lock_guard lock(meeting_->mutex);
    seat_.unmatched.reserve(most_messages);
    return absl::OkStatus();
  }

  absl::Status Transfer(size_t axis, std::span<const Message> messages) override {
    std::unique_lock lock(meeting_->mutex);
    absl::Status status;
    for (Message message : messages) {
      message.peer = mesh().Neighbour(peers().rank(), axis, message.peer);
      if (status.ok()) status = Offer(message);
    }
    for (PeerWatch watch(peers()); status.ok() && !seat_.unmatched.empty();) {
      for (const Message& message : seat_.unmatched) status.Update(watch.Check(message.peer));
      if (status.ok()) seat_.emptied.wait_for(lock, std::chrono::milliseconds(10));
    }
    seat_.unmatched.clear();
    return status;
  }

  absl::Status Offer(const Message& mine) {
    Meeting::Seat& other = meeting_->seats[mine.peer];
    const auto theirs = std::ranges::find_if(other.unmatched, [&](const Message& message) {
      return message.peer == peers().rank() && message.sent != mine.sent;
    });
    if (theirs == other.unmatched.end()) {
      seat_.unmatched.push_back(mine);
      return absl::OkStatus();
    }
    const Message& send = mine.sent ? mine : *theirs;
    const Message& receive = mine.sent ? *theirs : mine;
    if (send.bytes != receive.bytes) {
      return Failed("rank ", receive.peer, " sent ", send.bytes, " bytes to rank ", send.peer,
                    ", which expected ", receive.bytes);
    }
    std::memcpy(receive.data, send.data, send.bytes);
    other.unmatched.erase(theirs);
    if (other.unmatched.empty()) other.emptied.notify_one();
    return absl::OkStatus();
  }

  std::shared_ptr<Meeting> meeting_;
  Meeting::Seat& seat_;
};

}  // namespace

std::vector<std::unique_ptr<Peers>> InProcessPeers(int ranks) {
  const auto group = std::make_shared<Group>();
  std::vector<std::unique_ptr<Peers>> peers(std::max(ranks, 0));
  for (int rank = 0; rank < ranks; ++rank) peers[rank] = std::make_unique<ThreadPeers>(rank, ranks, group);
  return peers;
}

absl::StatusOr<std::unique_ptr<Communicator>> CreateInProcessCommunicator(Peers& peers) {
  auto* threads = dynamic_cast<ThreadPeers*>(&peers);
  if (threads == nullptr) return Failed("an in-process communicator needs ranks that share a process");
  ASSIGN_OR_RETURN(std::shared_ptr<Meeting> meeting, threads->NewMeeting());
  return std::make_unique<ThreadCommunicator>(peers, std::move(meeting));
}

}  // namespace sluice
