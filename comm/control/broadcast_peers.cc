#include "comm/control/broadcast_peers.h"

#include <algorithm>
#include <numeric>

#include "comm/control/peers.h"
#include "core/base/status.h"
#include "glog/logging.h"

namespace sluice {

absl::StatusOr<std::vector<std::string>> BroadcastPeers::AllGatherOn(Channel channel,
                                                                     const std::string& message) {
  RETURN_IF_ERROR(status());
  if (message.size() >= kMaxPayloadBytes) {
    return FailJob(*this, Failed("rank ", rank_, " has a message of ", message.size(),
                                 " bytes for the other ranks, but the limit is ", kMaxPayloadBytes));
  }
  Broadcast({Frame::Type::kMessage, rank_, static_cast<char>(channel) + message});

  std::unique_lock lock(mutex_);
  const auto missing = [&](Inbox& inbox) { return inbox.messages[channel].empty(); };
  for (bool warned = false; std::ranges::any_of(inboxes_, missing);) {
    RETURN_IF_ERROR(failure_);
    for (int sender = 0; sender < size(); ++sender) {
      if (HasLeft(sender) && missing(inboxes_[sender])) {
        lock.unlock();
        return FailJob(*this, LeftEarly(sender, rank_));
      }
    }
    if (delivered_.wait_for(lock, timeout()) == std::cv_status::no_timeout) continue;
    // A rank that still answers may be compiling or writing for any length of time.
    const int late = std::ranges::find_if(inboxes_, missing) - inboxes_.begin();
    LOG_IF(WARNING, late < size() && !std::exchange(warned, true))
        << "rank " << rank_ << " has waited " << timeout().count() << " s for rank " << late
        << ", and goes on waiting as long as that rank is alive";
  }
  std::vector<std::string> messages;
  for (Inbox& inbox : inboxes_) {
    messages.push_back(std::move(inbox.messages[channel].front()));
    inbox.messages[channel].pop_front();
  }
  return messages;
}

bool BroadcastPeers::IsCalled(Channel channel) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(inboxes_, [&](const Inbox& inbox) {
    return inbox.messages.contains(channel) && !inbox.messages.at(channel).empty();
  });
}

void BroadcastPeers::Fail(const absl::Status& status) {
  if (!status.ok() && !failed_) Broadcast(FailureFrame(rank_, status));
}

absl::Status BroadcastPeers::status() const {
  if (!failed_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return failure_;
}

void BroadcastPeers::Deliver(const Frame& frame) {
  const std::lock_guard lock(mutex_);
  if (frame.type == Frame::Type::kMessage && !frame.payload.empty()) {
    inboxes_[frame.rank].messages[static_cast<Channel>(frame.payload[0])].push_back(frame.payload.substr(1));
  } else if (frame.type == Frame::Type::kGoodbye) {
    inboxes_[frame.rank].closed = true;
  } else if (frame.type == Frame::Type::kFailure && !failed_) {
    failure_ = UnpackStatus(frame.payload);
    failure_.Update(Failed("rank ", frame.rank, " failed"));
    failed_ = true;
  }
  delivered_.notify_all();
}

void BroadcastPeers::Deliver(Channel channel, Messages messages) {
  messages.erase(rank_);
  const std::lock_guard lock(mutex_);
  for (auto& [sender, message] : messages) inboxes_[sender].messages[channel].push_back(std::move(message));
  delivered_.notify_all();
}

int RanksPerHost(const Peers& peers) {
  int run = peers.size();
  for (int rank = 1; rank < peers.size(); ++rank) {
    if (peers.NodeOf(rank) != peers.NodeOf(rank - 1)) run = std::gcd(run, rank);
  }
  return run;
}

}  // namespace sluice
