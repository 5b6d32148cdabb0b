// Collectives on host memory. Each blocks until it is done, and an error in one fails the job. Destroying a
// communicator waits for no other rank.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/communicator.h"

namespace sluice {

// All ranks call one of these together. The first is for JoinPeers, and loads UCC on first use, so a one-rank
// job should do without. The second is for InProcessPeers.
absl::StatusOr<std::unique_ptr<Communicator>> CreateUccCommunicator(Peers& peers);
absl::StatusOr<std::unique_ptr<Communicator>> CreateInProcessCommunicator(Peers& peers);

// Builds collectives from sends and receives. Every rank talks to all others at once, as each hop round a
// ring could find the next rank asleep. Sums are in rank order, so their bits depend on nothing but the
// terms.
class HostCommunicator : public Communicator {
 public:
  absl::Status Connect(const Mesh& mesh) final;
  absl::Status AllReduce(Stream& stream, size_t axis, void* data, int64_t count, DType dtype) final;
  absl::Status AllGather(Stream& stream, size_t axis, std::span<const CutTensor> tensors) final;
  absl::Status ReduceScatter(Stream& stream, size_t axis, std::span<const CutTensor> tensors,
                             DType dtype) final;
  absl::Status Exchange(Stream& stream, size_t axis, std::span<const Message> messages) final;

  // Nothing outlasts the call that issued it.
  absl::Status Poll() final { return absl::OkStatus(); }
  void Abort() final {}

 protected:
  // Data moves piece by piece. A piece stays in cache and fits UCC's pooled scratch memory; and as each has a
  // wait of its own, a long transfer is not mistaken for a late peer.
  static constexpr int64_t kPieceBytes = 512 << 10;

  explicit HostCommunicator(Peers& peers) : peers_(peers) {}

  // Called by Connect, once mesh() is known.
  virtual absl::Status Open(size_t most_messages) = 0;
  // As Exchange, but no message is empty, and several may go one way between two ranks, in order, if none of
  // them is longer than a piece.
  virtual absl::Status Transfer(size_t axis, std::span<const Message> messages) = 0;

  Peers& peers() const { return peers_; }
  const Mesh& mesh() const { return mesh_; }
  int Coordinate(size_t axis) const { return mesh_.Coordinate(peers_.rank(), axis); }

 private:
  struct Piece;

  absl::Status FailJobUnlessOk(const absl::Status& status) const;
  // Where a round's term from that rank arrives.
  std::byte* Room(int rank, int64_t place) { return &terms_[rank * kPieceBytes + place]; }
  // Of this rank's term and those at `place` in the others' rooms. `sum` may be `own`.
  absl::Status AddTerms(size_t axis, DType dtype, std::byte* sum, const std::byte* own, int64_t place,
                        int64_t bytes);
  template <typename Visitor>
  absl::Status ForEachRound(size_t axis, std::span<const CutTensor> tensors, Visitor visit);
  void Add(const Message& message);
  absl::Status Flush(size_t axis);

  Peers& peers_;
  Mesh mesh_;
  std::vector<Message> messages_;
  std::vector<std::byte> terms_;  // Of a sum: a piece for each rank of a group.
};

}  // namespace sluice
