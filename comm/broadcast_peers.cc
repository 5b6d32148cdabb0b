#include "comm/broadcast_peers.h"

#include <algorithm>

#include "core/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxFailureBytes = size_t{64} << 10;
// A rank may finish its part of a collective, and leave, a little before the others finish theirs.
constexpr auto kDepartureGrace = std::chrono::seconds(3);

absl::Status LeftEarly(int departed, int waiting) {
  return Failed("rank ", departed, " finished while rank ", waiting,
                " still waited for it; all ranks must make the same calls in the same order");
}

}  // namespace

Frame FailureFrame(int rank, const absl::Status& status) {
  std::string payload(1, static_cast<char>(status.code()));
  payload.append(status.message().substr(0, kMaxFailureBytes));
  return {Frame::Type::kFailure, rank, std::move(payload)};
}

absl::Status FailureIn(const Frame& frame) {
  if (frame.payload.empty() || frame.payload[0] == 0) return Failed("rank ", frame.rank, " failed");
  return {static_cast<absl::StatusCode>(frame.payload[0]), frame.payload.substr(1)};
}

absl::StatusOr<std::vector<std::string>> BroadcastPeers::AllGather(const std::string& message) {
  RETURN_IF_ERROR(status());
  if (message.size() > kMaxPayloadBytes) {
    return FailJob(*this, Failed("rank ", rank_, " has a message of ", message.size(),
                                 " bytes for the other ranks, but the limit is ", kMaxPayloadBytes));
  }
  Broadcast({Frame::Type::kMessage, rank_, message});

  std::unique_lock lock(mutex_);
  while (std::ranges::any_of(inboxes_, [](const Inbox& inbox) { return inbox.messages.empty(); })) {
    RETURN_IF_ERROR(failure_);
    for (int sender = 0; sender < size(); ++sender) {
      if (inboxes_[sender].closed && inboxes_[sender].messages.empty()) {
        lock.unlock();
        return FailJob(*this, LeftEarly(sender, rank_));
      }
    }
    delivered_.wait(lock);
  }
  std::vector<std::string> messages;
  for (Inbox& inbox : inboxes_) {
    messages.push_back(std::move(inbox.messages.front()));
    inbox.messages.pop_front();
  }
  return messages;
}

void BroadcastPeers::Fail(const absl::Status& status) {
  if (!status.ok() && !failed_) Broadcast(FailureFrame(rank_, status));
}

absl::Status BroadcastPeers::status() const {
  if (!failed_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::optional<int> BroadcastPeers::departed() const {
  const int rank = departed_;
  return rank < 0 ? std::nullopt : std::optional(rank);
}

void BroadcastPeers::Deliver(const Frame& frame) {
  const std::lock_guard lock(mutex_);
  if (frame.type == Frame::Type::kMessage) {
    inboxes_[frame.rank].messages.push_back(frame.payload);
  } else if (frame.type == Frame::Type::kGoodbye) {
    inboxes_[frame.rank].closed = true;
    if (departed_ < 0) departed_ = frame.rank;
  } else if (frame.type == Frame::Type::kFailure && !failed_) {
    failure_ = FailureIn(frame);
    failed_ = true;
  }
  delivered_.notify_all();
}

absl::Status PeerWatch::Check() {
  RETURN_IF_ERROR(peers_.status());
  const auto* broadcast = dynamic_cast<const BroadcastPeers*>(&peers_);
  const std::optional<int> departed = broadcast == nullptr ? std::nullopt : broadcast->departed();
  if (!departed) return absl::OkStatus();
  const auto now = std::chrono::steady_clock::now();
  if (!deadline_) deadline_ = now + kDepartureGrace;
  return now < *deadline_ ? absl::OkStatus() : FailJob(peers_, LeftEarly(*departed, peers_.rank()));
}

absl::Status FailJob(Peers& peers, const absl::Status& status) {
  peers.Fail(status);
  return peers.status();
}

}  // namespace sluice
