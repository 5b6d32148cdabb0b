#include "comm/cpu_communicators.h"

#include <algorithm>
#include <array>

#include "comm/peer_watch.h"
#include "core/half.h"
#include "core/status.h"

namespace sluice {
namespace {

// Small tensors travel together, so that they cost one wait between them.
constexpr size_t kPiecesInRound = 32;

using Adder = void (*)(std::byte* sum, const std::byte* a, const std::byte* b, int64_t bytes);

struct AddRounding {
  BFloat operator()(BFloat a, BFloat b) const { return Narrow<BFloat>(Widen(a) + Widen(b)); }
};

template <typename T, typename Plus = std::plus<T>>
void AddAs(std::byte* sum, const std::byte* a, const std::byte* b, int64_t bytes) {
  const auto* first = reinterpret_cast<const T*>(a);
  const int64_t count = bytes / int64_t{sizeof(T)};
  std::transform(first, first + count, reinterpret_cast<const T*>(b), reinterpret_cast<T*>(sum), Plus());
}

// Unsigned types wrap round without undefined behaviour, to the same bits.
absl::StatusOr<Adder> AdderOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return AddAs<float>;
    case DType::kF64:
      return AddAs<double>;
    case DType::kBF16:
      return AddAs<BFloat, AddRounding>;
    case DType::kI64:
      return AddAs<uint64_t>;
    case DType::kI32:
      return AddAs<uint32_t>;
    case DType::kU8:
      return AddAs<uint8_t>;
    default:
      return Failed("a collective cannot sum ", NameOf(dtype));
  }
}

}  // namespace

// The same stretch of each rank's part of a tensor.
struct HostCommunicator::Piece {
  const CutTensor* tensor = nullptr;
  Range stretch;
  int64_t place = 0;  // Among the round's bytes.

  // Within the whole tensor. Later ranks' parts may be shorter, or end before it.
  Range Of(int parts, int index) const {
    const Range part = tensor->Part(parts, index);
    const int64_t begin = std::min(stretch.begin, part.size);
    return {part.begin + begin, std::min(stretch.size, part.size - begin)};
  }
  // A message takes what it sends as it takes what it fills.
  std::byte* Input(int64_t offset) const {
    return static_cast<std::byte*>(const_cast<void*>(tensor->input)) + offset;
  }
  std::byte* Output(int64_t offset) const { return static_cast<std::byte*>(tensor->output) + offset; }
};

absl::Status HostCommunicator::FailJobUnlessOk(const absl::Status& status) const {
  return status.ok() ? status : FailJob(peers_, status);
}

absl::Status HostCommunicator::Connect(const Mesh& mesh) {
  mesh_ = mesh;
  int largest = 1;
  for (const Mesh::Axis& axis : mesh.axes()) largest = std::max(largest, axis.size);
  terms_.resize(largest * kPieceBytes);
  messages_.reserve(2 * kPiecesInRound * largest);
  return FailJobUnlessOk(Open(messages_.capacity()));
}

void HostCommunicator::Add(const Message& message) {
  if (message.bytes > 0) messages_.push_back(message);
}

absl::Status HostCommunicator::Flush(size_t axis) {
  absl::Status status = peers_.status();
  if (status.ok()) status = Transfer(axis, messages_);
  messages_.clear();
  return FailJobUnlessOk(status);
}

// The first rank's part is the longest, so all ranks find the same rounds from it.
template <typename Visitor>
absl::Status HostCommunicator::ForEachRound(size_t axis, std::span<const CutTensor> tensors, Visitor visit) {
  std::array<Piece, kPiecesInRound> pieces;
  size_t count = 0;
  int64_t bytes = 0;
  for (const CutTensor& tensor : tensors) {
    const int64_t longest = tensor.Part(mesh_.size(axis), 0).size;
    for (int64_t done = 0; done < longest;) {
      const int64_t size = std::min(longest - done, kPieceBytes - bytes);
      pieces[count++] = {&tensor, {done, size}, bytes};
      done += size;
      bytes += size;
      if (count < pieces.size() && bytes < kPieceBytes) continue;
      RETURN_IF_ERROR(visit(std::span(pieces).first(count)));
      count = 0;
      bytes = 0;
    }
  }
  return visit(std::span(pieces).first(count));
}

absl::Status HostCommunicator::AllGather(Stream& /*stream*/, size_t axis,
                                         std::span<const CutTensor> tensors) {
  const int parts = mesh_.size(axis);
  const int self = Coordinate(axis);
  return ForEachRound(axis, tensors, [&](std::span<const Piece> pieces) {
    for (const Piece& piece : pieces) {
      const Range own = piece.Of(parts, self);
      std::byte* source = own.size == 0 ? nullptr : piece.Input(piece.stretch.begin);
      if (source != piece.Output(own.begin)) std::copy_n(source, own.size, piece.Output(own.begin));
      for (int step = 1; step < parts; ++step) {
        const int peer = (self + step) % parts;
        const Range theirs = piece.Of(parts, peer);
        Add({peer, piece.Output(theirs.begin), theirs.size, false});
        Add({peer, source, own.size, true});
      }
    }
    return Flush(axis);
  });
}

absl::Status HostCommunicator::ReduceScatter(Stream& /*stream*/, size_t axis,
                                             std::span<const CutTensor> tensors, DType dtype) {
  const absl::StatusOr<Adder> add = AdderOf(dtype);
  RETURN_IF_ERROR(FailJobUnlessOk(add.status()));
  const int parts = mesh_.size(axis);
  const int self = Coordinate(axis);
  const auto room = [&](const Piece& piece, int rank) { return &terms_[rank * kPieceBytes + piece.place]; };
  return ForEachRound(axis, tensors, [&](std::span<const Piece> pieces) -> absl::Status {
    for (const Piece& piece : pieces) {
      for (int step = 1; step < parts; ++step) {
        const int peer = (self + step) % parts;
        const Range theirs = piece.Of(parts, peer);
        Add({peer, room(piece, peer), piece.Of(parts, self).size, false});
        Add({peer, piece.Input(theirs.begin), theirs.size, true});
      }
    }
    RETURN_IF_ERROR(Flush(axis));
    for (const Piece& piece : pieces) {
      const Range own = piece.Of(parts, self);
      if (own.size == 0) continue;
      const auto term = [&](int rank) { return rank == self ? piece.Input(own.begin) : room(piece, rank); };
      // Only the last addition writes the output, which in an all-reduce is also this rank's term.
      const std::byte* so_far = term(0);
      for (int rank = 1; rank < parts; ++rank) {
        std::byte* sum = rank + 1 == parts ? piece.Output(piece.stretch.begin) : room(piece, self);
        (*add)(sum, so_far, term(rank), own.size);
        so_far = sum;
      }
    }
    return absl::OkStatus();
  });
}

absl::Status HostCommunicator::AllReduce(Stream& stream, size_t axis, void* data, int64_t count,
                                         DType dtype) {
  CutTensor tensor{data, nullptr, count, SizeOf(dtype)};
  tensor.output = static_cast<std::byte*>(data) + tensor.Part(mesh_.size(axis), Coordinate(axis)).begin;
  RETURN_IF_ERROR(ReduceScatter(stream, axis, {&tensor, 1}, dtype));
  tensor.input = std::exchange(tensor.output, data);
  return AllGather(stream, axis, {&tensor, 1});
}

absl::Status HostCommunicator::Exchange(Stream& /*stream*/, size_t axis, std::span<const Message> messages) {
  for (const Message& message : messages) Add(message);
  return Flush(axis);
}

}  // namespace sluice
