#include "comm/cpu/cpu_communicators.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "comm/control/peer_watch.h"
#include "core/base/half.h"
#include "core/base/status.h"

namespace sluice {
namespace {

// Small tensors travel together, so that they cost one wait between them.
constexpr size_t kPiecesInRound = 32;
// About what can be sent in the time of one more wait.
constexpr int64_t kBytesWorthAWait = 32 << 10;

using Adder = void (*)(std::byte* sum, const std::byte* a, const std::byte* b, int64_t bytes);

struct AddRounding {
  template <typename T>
  T operator()(T a, T b) const {
    return Narrow<T>(Widen(a) + Widen(b));
  }
};

template <typename T, typename Plus = std::plus<T>>
void AddAs(std::byte* sum, const std::byte* a, const std::byte* b, int64_t bytes) {
  const auto* first = reinterpret_cast<const T*>(a);
  const auto* second = reinterpret_cast<const T*>(b);
  auto* result = reinterpret_cast<T*>(sum);
  const int64_t count = bytes / int64_t{sizeof(T)};
  // The compiler makes vector code of a loop only if its length is fixed and its arrays cannot overlap.
  constexpr int64_t kLanes = 16 / sizeof(T);
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    std::array<T, kLanes> block;
    for (int64_t i = 0; i < kLanes; ++i) block[i] = Plus()(first[done + i], second[done + i]);
    std::memcpy(result + done, block.data(), sizeof block);
  }
  std::transform(first + done, first + count, second + done, result + done, Plus());
}

// Unsigned types wrap round without undefined behaviour, to the same bits.
absl::StatusOr<Adder> AdderOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return AddAs<float>;
    case DType::kF64:
      return AddAs<double>;
    case DType::kF16:
      return AddAs<Half, AddRounding>;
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

absl::Status HostCommunicator::AddTerms(size_t axis, DType dtype, std::byte* sum, const std::byte* own,
                                        int64_t place, int64_t bytes) {
  const absl::StatusOr<Adder> add = AdderOf(dtype);
  RETURN_IF_ERROR(FailJobUnlessOk(add.status()));
  const int parts = mesh_.size(axis);
  const int self = Coordinate(axis);
  const auto term = [&](int rank) { return rank == self ? own : Room(rank, place); };
  const std::byte* so_far = term(0);
  for (int rank = 1; rank < parts; ++rank) {
    std::byte* next = rank + 1 == parts ? sum : Room(self, place);
    (*add)(next, so_far, term(rank), bytes);
    so_far = next;
  }
  return absl::OkStatus();
}

absl::Status HostCommunicator::ReduceScatter(Stream& /*stream*/, size_t axis,
                                             std::span<const CutTensor> tensors, DType dtype) {
  const int parts = mesh_.size(axis);
  const int self = Coordinate(axis);
  return ForEachRound(axis, tensors, [&](std::span<const Piece> pieces) -> absl::Status {
    for (const Piece& piece : pieces) {
      for (int step = 1; step < parts; ++step) {
        const int peer = (self + step) % parts;
        const Range theirs = piece.Of(parts, peer);
        Add({peer, Room(peer, piece.place), piece.Of(parts, self).size, false});
        Add({peer, piece.Input(theirs.begin), theirs.size, true});
      }
    }
    RETURN_IF_ERROR(Flush(axis));
    for (const Piece& piece : pieces) {
      const Range own = piece.Of(parts, self);
      if (own.size == 0) continue;
      RETURN_IF_ERROR(AddTerms(axis, dtype, piece.Output(piece.stretch.begin), piece.Input(own.begin),
                               piece.place, own.size));
    }
    return absl::OkStatus();
  });
}

absl::Status HostCommunicator::AllReduce(Stream& stream, size_t axis, void* data, int64_t count,
                                         DType dtype) {
  const int parts = mesh_.size(axis);
  const int self = Coordinate(axis);
  const int64_t size = SizeOf(dtype);
  // If each rank sends all of its term, there is one wait and not two. Two ranks send no more that way.
  const bool direct = count * size * (parts - 2) <= kBytesWorthAWait;
  // A round at a time, so that a sum is still in cache when it is gathered.
  const int64_t in_round = (direct ? 1 : parts) * kPieceBytes / size;
  for (int64_t done = 0; done < count; done += in_round) {
    std::byte* first = static_cast<std::byte*>(data) + done * size;
    CutTensor tensor{first, nullptr, std::min(in_round, count - done), size};
    if (direct) {
      for (int step = 1; step < parts; ++step) {
        const int peer = (self + step) % parts;
        Add({peer, Room(peer, 0), tensor.blocks * size, false});
        Add({peer, first, tensor.blocks * size, true});
      }
      RETURN_IF_ERROR(Flush(axis));
      RETURN_IF_ERROR(AddTerms(axis, dtype, first, first, 0, tensor.blocks * size));
    } else {
      tensor.output = first + tensor.Part(parts, self).begin;
      RETURN_IF_ERROR(ReduceScatter(stream, axis, {&tensor, 1}, dtype));
      tensor.input = std::exchange(tensor.output, first);
      RETURN_IF_ERROR(AllGather(stream, axis, {&tensor, 1}));
    }
  }
  return absl::OkStatus();
}

absl::Status HostCommunicator::Exchange(Stream& /*stream*/, size_t axis, std::span<const Message> messages) {
  for (const Message& message : messages) Add(message);
  return Flush(axis);
}

}  // namespace sluice
