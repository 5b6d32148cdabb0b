// Ranks that are threads of one process.
#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/broadcast_peers.h"
#include "comm/cpu_communicators.h"
#include "comm/peers.h"
#include "core/status.h"

namespace sluice {
namespace {

// One rank's part in an all-reduce.
struct Operand {
  void* data;
  int64_t count;
  DType dtype;
};

// Where the ranks of one communicator meet.
struct Meeting {
  std::mutex mutex;
  std::condition_variable finished;
  std::vector<const Operand*> waiting;  // By rank. The last to arrive sums them and clears this.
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
    if (rank() == 0) {
      group_->meeting = std::make_shared<Meeting>();
      group_->meeting->waiting.resize(size());
    }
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

template <typename T>
void SumInRankOrder(const std::vector<const Operand*>& operands) {
  const int64_t count = operands[0]->count;
  T* sum = static_cast<T*>(operands[0]->data);
  for (size_t rank = 1; rank < operands.size(); ++rank) {
    const T* term = static_cast<const T*>(operands[rank]->data);
    for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
  }
  for (size_t rank = 1; rank < operands.size(); ++rank) {
    std::copy_n(sum, count, static_cast<T*>(operands[rank]->data));
  }
}

absl::Status Sum(const std::vector<const Operand*>& operands) {
  const Operand& first = *operands[0];
  for (size_t rank = 1; rank < operands.size(); ++rank) {
    const Operand& other = *operands[rank];
    if (other.count != first.count || other.dtype != first.dtype) {
      return Failed("all-reduce of ", first.count, " ", NameOf(first.dtype), " on rank 0 met one of ",
                    other.count, " ", NameOf(other.dtype), " on rank ", rank);
    }
  }
  // Unsigned types wrap round without undefined behaviour, to the same bits.
  switch (first.dtype) {
    case DType::kF32:
      SumInRankOrder<float>(operands);
      break;
    case DType::kF64:
      SumInRankOrder<double>(operands);
      break;
    case DType::kI64:
      SumInRankOrder<uint64_t>(operands);
      break;
    case DType::kI32:
      SumInRankOrder<uint32_t>(operands);
      break;
    case DType::kU8:
      SumInRankOrder<uint8_t>(operands);
      break;
    default:
      return Failed("all-reduce cannot sum ", NameOf(first.dtype));
  }
  return absl::OkStatus();
}

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Peers& peers, std::shared_ptr<Meeting> meeting)
      : peers_(peers), meeting_(std::move(meeting)) {}

  absl::Status AllReduce(Stream& /*stream*/, void* data, int64_t count, DType dtype) override {
    const Operand operand = {data, count, dtype};
    std::unique_lock lock(meeting_->mutex);
    RETURN_IF_ERROR(peers_.status());
    std::vector<const Operand*>& waiting = meeting_->waiting;
    const Operand*& mine = waiting[peers_.rank()];
    mine = &operand;
    if (std::ranges::count(waiting, nullptr) == 0) {
      const absl::Status summed = Sum(waiting);
      peers_.Fail(summed);
      if (summed.ok()) std::ranges::fill(waiting, nullptr);
      meeting_->finished.notify_all();
    }
    PeerWatch watch(peers_);
    while (mine != nullptr) {
      if (absl::Status status = watch.Check(); !status.ok()) {
        mine = nullptr;
        return status;
      }
      meeting_->finished.wait_for(lock, std::chrono::milliseconds(10));
    }
    return absl::OkStatus();
  }

  // Nothing outlasts the call that issued it.
  absl::Status Poll() override { return absl::OkStatus(); }
  void Abort() override {}

 private:
  Peers& peers_;
  std::shared_ptr<Meeting> meeting_;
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
