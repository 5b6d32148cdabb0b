#include "comm/ordered/ordered_sums.h"

#include <algorithm>
#include <map>

#include "core/base/status.h"
#include "core/ops/build.h"

namespace sluice {
namespace {

// For a piece from each rank of a group.
constexpr int64_t kRoomBytes = int64_t{64} << 20;
// Two terms have the same sum in either order.
constexpr int kFewestOrdered = 3;

class OrderedSums final : public Communicator {
 public:
  OrderedSums(std::unique_ptr<Communicator> inner, int rank, Device& device)
      : device_(device), rank_(rank), inner_(std::move(inner)) {}

  absl::Status Connect(const Mesh& mesh) override {
    mesh_ = mesh;
    RETURN_IF_ERROR(inner_->Connect(mesh));
    int largest = 0;
    for (size_t axis = 0; axis < mesh.axes().size(); ++axis) {
      if (!Orders(axis, DType::kF32)) continue;
      largest = std::max(largest, mesh.size(axis));
      messages_.clear();
      for (int peer = 0; peer < mesh.size(axis); ++peer) {
        if (peer != mesh.Coordinate(rank_, axis))
          messages_.insert(messages_.end(), {{.peer = peer}, {.peer = peer, .sent = true}});
      }
      RETURN_IF_ERROR(inner_->PrepareExchanges(axis, messages_));
    }
    return largest == 0 ? absl::OkStatus() : PrepareSums(largest);
  }

  absl::Status AllReduce(Stream& stream, size_t axis, void* data, int64_t count, DType dtype) override {
    if (!Orders(axis, dtype)) return inner_->AllReduce(stream, axis, data, count, dtype);
    CutTensor tensor{data, nullptr, count, SizeOf(dtype)};
    tensor.output = At(data, tensor.Part(mesh_.size(axis), mesh_.Coordinate(rank_, axis)).begin);
    RETURN_IF_ERROR(ReduceScatter(stream, axis, {&tensor, 1}, dtype));
    tensor.input = std::exchange(tensor.output, data);
    return inner_->AllGather(stream, axis, {&tensor, 1});
  }

  absl::Status ReduceScatter(Stream& stream, size_t axis, std::span<const CutTensor> tensors,
                             DType dtype) override {
    if (!Orders(axis, dtype)) return inner_->ReduceScatter(stream, axis, tensors, dtype);
    for (const CutTensor& tensor : tensors) {
      for (int64_t done = 0; done < tensor.Part(mesh_.size(axis), 0).size; done += piece_bytes_)
        RETURN_IF_ERROR(SumPiece(stream, axis, tensor, done, *adders_.at(dtype)));
    }
    return absl::OkStatus();
  }

  absl::Status PrepareExchanges(size_t axis, std::span<const Message> messages) override {
    return inner_->PrepareExchanges(axis, messages);
  }
  absl::Status AllGather(Stream& stream, size_t axis, std::span<const CutTensor> tensors) override {
    return inner_->AllGather(stream, axis, tensors);
  }
  absl::Status Exchange(Stream& stream, size_t axis, std::span<const Message> messages) override {
    return inner_->Exchange(stream, axis, messages);
  }
  absl::Status Poll() override { return inner_->Poll(); }
  void Abort() override { inner_->Abort(); }
  void SetReplayDropper(const std::function<void()>& drop) override { inner_->SetReplayDropper(drop); }

 private:
  static void* At(const void* data, int64_t offset) {
    return static_cast<char*>(const_cast<void*>(data)) + offset;
  }
  void* RoomOf(int peer) const { return At(room_.get(), peer * piece_bytes_); }

  bool Orders(size_t axis, DType dtype) const {
    return axis != kStageAxis && mesh_.size(axis) >= kFewestOrdered && IsFloat(dtype) && dtype != DType::kF64;
  }

  // Each kernel adds two whole pieces, whatever part of them is in use.
  absl::Status PrepareSums(int ranks) {
    piece_bytes_ = RoundUp(kRoomBytes / std::max(ranks, 16), kBufferAlignment);
    ASSIGN_OR_RETURN(room_, device_.Allocate(ranks * piece_bytes_, MemoryKind::kDevice));
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device_.CreateStream());
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      Graph graph;
      const TensorType piece{dtype, {piece_bytes_ / SizeOf(dtype)}};
      ops::Map(graph, ScalarOp::kAdd, {graph.AddInput("sum", piece), graph.AddInput("term", piece)});
      ASSIGN_OR_RETURN(adders_[dtype], device_.Prepare(graph.SpecOf(graph.nodes[0]), *stream));
    }
    return absl::OkStatus();
  }

  // Of each rank's part, the piece from `begin` on.
  absl::Status SumPiece(Stream& stream, size_t axis, const CutTensor& tensor, int64_t begin, Kernel& add) {
    const int parts = mesh_.size(axis);
    const int self = mesh_.Coordinate(rank_, axis);
    const auto piece_of = [&](int peer) {
      const Range part = tensor.Part(parts, peer);
      return Range{part.begin + std::min(begin, part.size),
                   std::clamp<int64_t>(part.size - begin, 0, piece_bytes_)};
    };
    const Range own = piece_of(self);
    messages_.clear();
    for (int peer = 0; peer < parts; ++peer) {
      if (peer == self) continue;
      messages_.push_back({peer, At(tensor.input, piece_of(peer).begin), piece_of(peer).size, true});
      messages_.push_back({peer, RoomOf(peer), own.size, false});
    }
    RETURN_IF_ERROR(inner_->Exchange(stream, axis, messages_));
    if (own.size == 0) return absl::OkStatus();
    RETURN_IF_ERROR(stream.Copy(RoomOf(self), At(tensor.input, own.begin), own.size));
    for (int peer = 1; peer < parts; ++peer) {
      void* const terms[] = {RoomOf(0), RoomOf(peer)};
      RETURN_IF_ERROR(add.Launch(stream, {terms, {terms, 1}}));
    }
    return stream.Copy(At(tensor.output, begin), RoomOf(0), own.size);
  }

  Device& device_;
  int rank_;
  Mesh mesh_;
  int64_t piece_bytes_ = 0;
  Memory room_;
  std::map<DType, std::unique_ptr<Kernel>> adders_;
  std::vector<Message> messages_;
  std::unique_ptr<Communicator> inner_;  // It must end its work before the room is freed.
};

}  // namespace

std::unique_ptr<Communicator> WithOrderedSums(std::unique_ptr<Communicator> inner, int rank, Device& device) {
  return std::make_unique<OrderedSums>(std::move(inner), rank, device);
}

}  // namespace sluice
