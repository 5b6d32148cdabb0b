// How ranks reach each other: small control messages through Peers, tensors through a Communicator.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/device.h"
#include "core/backend/mesh.h"
#include "core/tensor.h"

namespace sluice {

inline constexpr double kDefaultTimeoutSeconds = 600;

// This rank's link to the others, and the one place where the job's first failure is kept.
// Destroying it says goodbye; a rank that vanishes without that fails the job.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Nodes are numbered in the order of their first ranks.
  virtual int NodeOf(int /*rank*/) const { return 0; }
  // The network interface by which this rank reaches the others, and the only one to listen on.
  virtual std::string NetworkInterface() const { return "lo"; }
  // How many ranks of this node, this one included, may run on any of this rank's cores.
  virtual int RanksSharingCores() const { return size(); }
  // Whether that rank has said goodbye. Cheap enough to poll, from any thread.
  virtual bool HasLeft(int /*rank*/) const { return false; }

  // Conversations that different threads hold at the same time.
  enum class Channel : uint8_t { kMain, kSaves, kInterruption, kLoading };

  // Every rank's message, in rank order. On a channel all ranks call it in the same order, one thread at a
  // time. Returns an error rather than wait for a rank that has failed or left.
  virtual absl::StatusOr<std::vector<std::string>> AllGatherOn(Channel channel,
                                                               const std::string& message) = 0;
  absl::StatusOr<std::vector<std::string>> AllGather(const std::string& message) {
    return AllGatherOn(Channel::kMain, message);
  }
  // Whether another rank is waiting in AllGatherOn for this one.
  virtual bool IsCalled(Channel channel) const = 0;
  // From now on, a rank that is not heard from for this long fails the job.
  virtual void SetTimeout(double seconds) = 0;
  virtual double timeout_seconds() const = 0;

  // Stops the job: every rank's status() soon has this code and message. The first failure wins.
  virtual void Fail(const absl::Status& status) = 0;
  // Cheap enough to poll. Both this and Fail may be called from any thread.
  virtual absl::Status status() const = 0;
};

// Lets tests run several ranks on one GPU, which is correct but very slow.
inline bool RanksMayShareGpus() {
  const char* setting = std::getenv("SLUICE_TEST_SHARE_GPU");
  return setting != nullptr && std::string_view(setting) == "1";
}

// A tensor of which each rank of a group has, or gets, its ShareOf the blocks.
struct CutTensor {
  const void* input = nullptr;
  void* output = nullptr;
  int64_t blocks = 0;  // Of the whole.
  int64_t block_bytes = 0;

  // In bytes.
  Range Part(int parts, int index) const {
    const Range share = ShareOf(blocks, parts, index);
    return {share.begin * block_bytes, share.size * block_bytes};
  }
};

// A send or a receive.
struct Message {
  int peer = 0;  // A coordinate on the axis.
  void* data = nullptr;
  int64_t bytes = 0;
  bool sent = false;
};

// Collectives within a group: the ranks that differ on one axis of a mesh, of which there must be two or
// more. Each is work on `stream`. A rank issues its own from one thread at a time, in an order that all its
// groups share. A call that has to wait gives up once Peers::status() is an error. Must not outlive its Peers
// or its Device.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // All ranks call it together, once and before all else, from the thread that calls Peers::AllGather.
  virtual absl::Status Connect(const Mesh& mesh) = 0;
  // Makes the connections that exchanges with these peers need, which their first use would otherwise make in
  // the middle of a step. Only `peer` and `sent` count. The peers call it too, while no step runs.
  virtual absl::Status PrepareExchanges(size_t /*axis*/, std::span<const Message> /*messages*/) {
    return absl::OkStatus();
  }

  // Sums `count` elements of f32, f64, f16, bf16, i64, i32 or u8 in place. Every rank gets the same bits.
  virtual absl::Status AllReduce(Stream& stream, size_t axis, void* data, int64_t count, DType dtype) = 0;
  // From this rank's parts to the wholes.
  virtual absl::Status AllGather(Stream& stream, size_t axis, std::span<const CutTensor> tensors) = 0;
  // From wholes, which stay unchanged, to this rank's parts of their sums. The types are AllReduce's.
  virtual absl::Status ReduceScatter(Stream& stream, size_t axis, std::span<const CutTensor> tensors,
                                     DType dtype) = 0;
  // At most one send to each peer and one receive from it, which all go on at once. Only those peers take
  // part. A send may wait until its receive is issued.
  virtual absl::Status Exchange(Stream& stream, size_t axis, std::span<const Message> messages) = 0;

  // An error in work that was issued earlier. Any thread may ask.
  virtual absl::Status Poll() = 0;
  // Ends unfinished collectives after a failure. No other thread may be inside the communicator.
  virtual void Abort() = 0;
  // An abort waits for all replays of its collectives to be destroyed, so it first calls this, if it is not
  // null.
  virtual void SetReplayDropper(const std::function<void()>& /*drop*/) {}
};

}  // namespace sluice
