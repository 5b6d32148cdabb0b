#include "test/comm/mesh_cases.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "gtest/gtest.h"

namespace sluice {
namespace {

constexpr int64_t kGuardBytes = 16;
// More than a piece of any communicator, with a ragged end.
constexpr int64_t kLongBytes = 600'008;

constexpr int64_t kPeriod = 29;

// Element i of what `rank` gives. All sums of them are exact in every type.
int64_t Term(int64_t rank, int64_t i) { return (i + 7 * rank) % kPeriod + rank; }

struct Cut {
  int64_t blocks;
  int64_t unit;  // Elements in a block.
};

class AxisCases {
 public:
  AxisCases(const MeshRank& rank, size_t axis)
      : rank_(rank),
        axis_(axis),
        group_(rank.mesh.Group(rank.rank, axis)),
        parts_(rank.mesh.size(axis)),
        self_(rank.mesh.Coordinate(rank.rank, axis)) {}

  template <typename T>
  void Sum() {
    for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{1000}, Long<T>()}) {
      T* data = Buffer<T>(count, Terms(rank_.rank), Sums());
      Check("all-reduce", rank_.communicator.AllReduce(rank_.stream, axis_, data, count, DTypeOf<T>()));
    }
    std::vector<CutTensor> tensors;
    for (const auto& [blocks, unit] : Cuts<T>()) {
      const Range own = ShareOf(blocks, parts_, self_);
      tensors.push_back({Buffer<T>(blocks * unit, Terms(rank_.rank), Terms(rank_.rank)),
                         Buffer<T>(own.size * unit, Unset, Sums(own.begin * unit)), blocks,
                         unit * SizeOf(DTypeOf<T>())});
    }
    Check("reduce-scatter", rank_.communicator.ReduceScatter(rank_.stream, axis_, tensors, DTypeOf<T>()));
  }

  void Gather() {
    std::vector<CutTensor> tensors;
    for (const auto& [blocks, unit] : Cuts<uint8_t>()) {
      const int64_t own = ShareOf(blocks, parts_, self_).size * unit;
      const uint8_t* input = Buffer<uint8_t>(own, Terms(rank_.rank), Terms(rank_.rank));
      const size_t start = expected_.size();
      tensors.push_back({input, Buffer<uint8_t>(blocks * unit, Unset, Unset), blocks, unit});
      for (int part = 0; part < parts_; ++part) {
        const Range share = ShareOf(blocks, parts_, part);
        Fill<uint8_t>(&expected_[start + share.begin * unit], share.size * unit, Terms(group_[part]));
      }
    }
    Check("all-gather", rank_.communicator.AllGather(rank_.stream, axis_, tensors));
  }

  // Every rank to every rank, itself too, with messages that are empty, short and long.
  void AllToAll() {
    const auto bytes = [](int from, int to) {
      return std::array<int64_t, 3>{5, 0, kLongBytes}[(from + 2 * to) % 3];
    };
    std::vector<Message> messages;
    for (int peer = 0; peer < parts_; ++peer) {
      messages.push_back(Send(peer, bytes(self_, peer)));
      messages.push_back(Receive(peer, bytes(peer, self_)));
    }
    Check("all-to-all", Exchange(messages));
  }

  // The first rank's receive cannot begin until its send has ended, yet it issues them together.
  void Relay() {
    const int next = (self_ + 1) % parts_;
    const int previous = (self_ + parts_ - 1) % parts_;
    const Message receive = Receive(previous, 2 * kLongBytes);
    const Message send = Send(next, 2 * kLongBytes);
    absl::Status status = self_ == 0 ? Exchange({receive, send}) : Exchange({receive});
    if (self_ != 0) status.Update(Exchange({send}));
    Check("relay", status);
  }

 private:
  using Values = std::function<int64_t(int64_t index)>;

  template <typename T>
  static int64_t Long() {
    return kLongBytes / SizeOf(DTypeOf<T>());
  }
  static int64_t Unset(int64_t /*index*/) { return 255; }
  static Values Terms(int64_t rank, int64_t first = 0) {
    return [=](int64_t i) { return Term(rank, first + i); };
  }
  Values Sums(int64_t first = 0) const {
    return [this, first](int64_t i) {
      int64_t sum = 0;
      for (const int64_t member : group_) sum += Term(member, first + i);
      return sum;
    };
  }

  // Even, uneven, with empty parts, empty in both ways, long; and more small ones than travel together.
  template <typename T>
  std::vector<Cut> Cuts() const {
    std::vector<Cut> cuts{{2 * parts_, 3}, {parts_ + 1, 5}, {1, 7},
                          {0, 4},          {3, 0},          {parts_ + 1, Long<T>() / 2}};
    for (int64_t blocks = 1; blocks < 40; ++blocks) cuts.push_back({blocks, 1});
    return cuts;
  }

  // Quick under sanitizers too, since all values repeat.
  template <typename T>
  static void Fill(std::byte* memory, int64_t count, const Values& values) {
    T* data = reinterpret_cast<T*>(memory);
    for (int64_t i = 0; i < std::min(count, kPeriod); ++i) data[i] = static_cast<T>(values(i));
    for (int64_t done = kPeriod; done < count; done *= 2)
      std::copy_n(data, std::min(done, count - done), data + done);
  }

  // Memory that holds `before`, and must hold `after` at the next Check, with what follows it unchanged.
  template <typename T>
  T* Buffer(int64_t count, const Values& before, const Values& after) {
    const auto start = static_cast<int64_t>(expected_.size());
    const int64_t bytes = RoundUp(count * SizeOf(DTypeOf<T>()), kGuardBytes) + kGuardBytes;
    if (start + bytes > kMeshCaseBytes) std::abort();
    expected_.resize(start + bytes);
    std::memset(rank_.memory + start, 0, bytes);
    Fill<T>(rank_.memory + start, count, before);
    Fill<T>(&expected_[start], count, after);
    return reinterpret_cast<T*>(rank_.memory + start);
  }

  Message Send(int peer, int64_t bytes) {
    return {peer, Buffer<uint8_t>(bytes, Terms(rank_.rank, peer), Terms(rank_.rank, peer)), bytes, true};
  }
  Message Receive(int peer, int64_t bytes) {
    return {peer, Buffer<uint8_t>(bytes, Unset, Terms(group_[peer], self_)), bytes, false};
  }
  absl::Status Exchange(const std::vector<Message>& messages) const {
    return rank_.communicator.Exchange(rank_.stream, axis_, messages);
  }

  void Check(const char* what, const absl::Status& issued) {
    EXPECT_EQ(issued.ok() ? rank_.finish() : issued, absl::OkStatus()) << what;
    EXPECT_EQ(std::memcmp(expected_.data(), rank_.memory, expected_.size()), 0)
        << what << " on rank " << rank_.rank << " along axis " << axis_;
    expected_.clear();
  }

  const MeshRank& rank_;
  size_t axis_;
  std::vector<int64_t> group_;
  int parts_;
  int self_;
  std::vector<std::byte> expected_;  // All the memory that is in use.
};

}  // namespace

void PrepareMeshCases(const MeshRank& rank) {
  for (size_t axis = 0; axis < kMeshAxes; ++axis) {
    if (rank.mesh.size(axis) == 1) continue;
    std::vector<Message> messages;
    for (int peer = 0; peer < rank.mesh.size(axis); ++peer)
      messages.insert(messages.end(), {{.peer = peer, .sent = true}, {.peer = peer, .sent = false}});
    EXPECT_EQ(rank.communicator.PrepareExchanges(axis, messages), absl::OkStatus());
  }
}

void RunMeshCases(const MeshRank& rank) {
  for (size_t axis = 0; axis < kMeshAxes; ++axis) {
    if (rank.mesh.size(axis) == 1) continue;
    AxisCases cases(rank, axis);
    cases.Sum<float>();
    cases.Sum<double>();
    cases.Sum<int64_t>();
    cases.Sum<int32_t>();
    cases.Sum<uint8_t>();
    cases.Gather();
    cases.AllToAll();
    cases.Relay();
  }
}

}  // namespace sluice
