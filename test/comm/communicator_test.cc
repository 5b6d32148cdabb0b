#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <random>
#include <thread>

#include "comm/cpu_communicators.h"
#include "gtest/gtest.h"
#include "test/comm/mesh_cases.h"
#include "test/comm/ranks.h"

namespace sluice {
namespace {

using enum absl::StatusCode;

// On a CPU a collective has run when the call returns, so nothing is asked of the stream.
class UnusedStream final : public Stream {
  absl::Status Copy(void*, const void*, int64_t) override { std::abort(); }
  absl::Status Record(Event&) override { std::abort(); }
  absl::Status Wait(Event&) override { std::abort(); }
  absl::Status Synchronize() override { std::abort(); }
  void* native_handle() override { std::abort(); }
};

template <typename T>
absl::Status Sum(Communicator& communicator, std::vector<T>& values) {
  UnusedStream stream;
  return communicator.AllReduce(stream, kDataAxis, values.data(), std::ssize(values), DTypeOf<T>());
}

std::unique_ptr<Communicator> Connect(Ranks kind, Peers& peers, const std::optional<Mesh>& mesh = {}) {
  auto communicator =
      (kind == Ranks::kThreads ? CreateInProcessCommunicator(peers) : CreateUccCommunicator(peers)).value();
  EXPECT_EQ(communicator->Connect(mesh.value_or(Mesh::Of(1, 1, peers.size(), 1))), absl::OkStatus());
  return communicator;
}

// Of such different sizes that their sum depends on its order.
std::vector<float> Terms(int rank, int count) {
  std::mt19937 random(rank);
  std::vector<float> terms(count);
  for (float& term : terms) {
    term = std::uniform_real_distribution<float>(-1, 1)(random);
    term = std::ldexp(term, -static_cast<int>(random() % 12));
  }
  return terms;
}

class CommunicatorTest : public testing::TestWithParam<Ranks> {
 protected:
  static std::unique_ptr<Communicator> Create(Peers& peers) { return Connect(GetParam(), peers); }
};
INSTANTIATE_TEST_SUITE_P(, CommunicatorTest,
                         testing::Values(Ranks::kThreads, Ranks::kProcesses, Ranks::kNodes));

TEST_P(CommunicatorTest, WorksAlongEachAxisFromAnotherThread) {
  for (const Mesh& mesh :
       {Mesh::Of(1, 1, 2, 2), Mesh::Of(1, 2, 1, 3), Mesh::Of(1, 1, 4, 1), Mesh::Of(1, 2, 2, 2)}) {
    RunRanks(GetParam(), mesh.ranks(), [&](std::unique_ptr<Peers>& peers) {
      const std::unique_ptr<Communicator> communicator = Connect(GetParam(), *peers, mesh);
      std::vector<std::byte> memory(kMeshCaseBytes);
      UnusedStream stream;
      const MeshRank rank{mesh, peers->rank(), *communicator, stream, memory.data(), absl::OkStatus};
      std::thread thread(RunMeshCases, rank);
      EXPECT_EQ(peers->AllGather("meanwhile").status(), absl::OkStatus());
      thread.join();
      EXPECT_EQ(peers->AllGather("all are done").status(), absl::OkStatus());
    });
  }
}

TEST_P(CommunicatorTest, EveryRankGetsTheSameBits) {
  for (const int size : {3, 4, 5, 8}) {
    RunRanks(GetParam(), size, [size](std::unique_ptr<Peers>& peers) {
      const std::unique_ptr<Communicator> communicator = Create(*peers);
      for (const int count : {100, 5000, 140'000}) {
        std::vector<float> values = Terms(peers->rank(), count);
        ASSERT_EQ(Sum(*communicator, values), absl::OkStatus());
        const std::string bits(reinterpret_cast<const char*>(values.data()), count * sizeof(float));
        EXPECT_EQ(std::ranges::count(peers->AllGather(bits).value(), bits), size) << count;
        if (peers->rank() != 0) continue;

        std::vector<double> error(values.begin(), values.end());
        for (int rank = 0; rank < size; ++rank) {
          std::ranges::transform(error, Terms(rank, count), error.begin(), std::minus());
        }
        EXPECT_LT(std::ranges::max(error), 1e-6);
        EXPECT_GT(std::ranges::min(error), -1e-6);
      }
    });
  }
}

TEST_P(CommunicatorTest, SeveralMayExistAndEndAtDifferentTimes) {
  RunRanks(GetParam(), 2, [](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> lasting = Create(*peers);
    for (int round = 0; round < 3; ++round) {
      std::unique_ptr<Communicator> brief = Create(*peers);
      std::vector<int32_t> values = {round};
      EXPECT_EQ(Sum(*brief, values), absl::OkStatus());
      if (peers->rank() == round) brief.reset();
      EXPECT_EQ(Sum(*lasting, values), absl::OkStatus());
      EXPECT_EQ(values[0], 4 * round);
    }
  });
}

TEST_P(CommunicatorTest, EveryWaitEndsWithThePeersFailure) {
  // In each pair, the first rank makes a call of another kind, and the second stays away.
  RunRanks(GetParam(), 10, [](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> communicator = Connect(GetParam(), *peers, Mesh::Of(1, 5, 2, 1));
    ASSERT_EQ(peers->AllGather("all have one").status(), absl::OkStatus());
    if (peers->rank() % 2 == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      peers->Fail(absl::DataLossError("bad sample"));
      return;
    }
    UnusedStream stream;
    std::vector<float> input(1'000'000);
    std::vector<float> output(input.size());
    const CutTensor tensor{input.data(), output.data(), std::ssize(input), sizeof(float)};
    const Message message{1, input.data(), 4 * std::ssize(input), peers->rank() == 6};
    const auto call = [&] {
      if (peers->rank() == 0) return Sum(*communicator, input);
      if (peers->rank() == 2) return communicator->AllGather(stream, kDataAxis, {&tensor, 1});
      if (peers->rank() == 4)
        return communicator->ReduceScatter(stream, kDataAxis, {&tensor, 1}, DType::kF32);
      return communicator->Exchange(stream, kDataAxis, {&message, 1});
    };
    EXPECT_EQ(call(), absl::DataLossError("bad sample"));
  });
}

// The first stage finishes at once, and the second goes on for longer than a wait for the first would.
TEST(UccCommunicator, AStageMayGoOnAfterAnotherHasFinished) {
  RunRanks(Ranks::kProcesses, 4, [](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> communicator =
        Connect(Ranks::kProcesses, *peers, Mesh::Of(1, 2, 2, 1));
    if (peers->rank() < 2) return;
    if (peers->rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(3300));
    std::vector<float> values(10, 1);
    EXPECT_EQ(Sum(*communicator, values), absl::OkStatus());
    EXPECT_EQ(values[0], 2);
  });
}

TEST_P(CommunicatorTest, AWaitForARankThatHasFinishedEnds) {
  RunRanks(GetParam(), 2, [](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> communicator = Create(*peers);
    if (peers->rank() == 0) return;
    std::vector<float> values(10);
    EXPECT_PRED3(IsError, Sum(*communicator, values), kInternal, "rank 0 finished while rank 1 still waited");
  });
}

TEST_P(CommunicatorTest, RefusesATypeThatItCannotSum) {
  RunRanks(GetParam(), 2, [](std::unique_ptr<Peers>& peers) {
    UnusedStream stream;
    bool value = true;
    const std::unique_ptr<Communicator> communicator = Create(*peers);
    peers->AllGather("all have one").IgnoreError();
    EXPECT_PRED3(IsError, communicator->AllReduce(stream, kDataAxis, &value, 1, DType::kBool), kInternal,
                 "sum bool");
  });
}

TEST(InProcessCommunicator, NamesCollectivesThatDoNotMatch) {
  RunRanks(Ranks::kThreads, 2, [](std::unique_ptr<Peers>& peers) {
    std::vector<float> values(3 + peers->rank());
    EXPECT_PRED3(IsError, Sum(*Connect(Ranks::kThreads, *peers), values), kInternal,
                 "rank 0 sent 4 bytes to rank 1, which expected 8");
  });
}

TEST(UccCommunicator, ARankKilledInMidTransferGivesAnErrorAndNeverAWrongSum) {
  // Several times each, since the survivors may be inside a piece or between two.
  for (int round = 0; round < 12; ++round) {
    const int victim = round % 3;
    const Ranks kind = round < 6 ? Ranks::kProcesses : Ranks::kNodes;
    const auto body = [&](std::unique_ptr<Peers>& peers) {
      const std::unique_ptr<Communicator> communicator = Connect(Ranks::kProcesses, *peers);
      ASSERT_EQ(peers->AllGather("all have one").status(), absl::OkStatus());
      const std::jthread killer([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        if (peers->rank() == victim) kill(getpid(), SIGKILL);
      });
      absl::Status status;
      while (status.ok()) {
        std::vector<float> values(round < 9 ? 500'000 : 4, 1);
        status = Sum(*communicator, values);
        EXPECT_TRUE(!status.ok() || std::ranges::count(values, 3) == std::ssize(values)) << "round " << round;
        std::vector<float> whole(3 * values.size());
        const CutTensor tensor{values.data(), whole.data(), std::ssize(whole), sizeof(float)};
        UnusedStream stream;
        if (status.ok()) status = communicator->AllGather(stream, kDataAxis, {&tensor, 1});
        EXPECT_TRUE(!status.ok() || std::ranges::count(whole, 3) == std::ssize(whole)) << "round " << round;
      }
      EXPECT_PRED3(IsError, status, kInternal, "connection to rank " + std::to_string(victim));
    };
    RunRanks(kind, 3, body, victim);
  }
}

TEST(UccCommunicator, AMessageArrivesThoughItsSenderThenWaitsForSomethingElse) {
  RunRanks(Ranks::kNodes, 2, [](std::unique_ptr<Peers>& peers) {
    // UCX copies the message, as it does shorter ones, and the socket takes only a part of the copy.
    setenv("UCX_ZCOPY_THRESH", "inf", /*replace=*/1);
    for (const char* name : {"UCX_TCP_SNDBUF", "UCX_TCP_RCVBUF"}) setenv(name, "4k", /*replace=*/1);
    const std::unique_ptr<Communicator> communicator = Connect(Ranks::kNodes, *peers);
    std::vector<char> bytes(60'000, static_cast<char>(1 + peers->rank()));
    const Message message{1 - peers->rank(), bytes.data(), std::ssize(bytes), peers->rank() == 0};
    UnusedStream stream;
    EXPECT_EQ(communicator->Exchange(stream, kDataAxis, {&message, 1}), absl::OkStatus());
    EXPECT_EQ(bytes.back(), 1);
    ExpectGather(peers);
  });
}

TEST(UccCommunicator, LeavesSignalHandlersAlone) {
  const auto handlers = [] {
    std::vector<void (*)(int)> all;
    for (int signal = 1; signal <= SIGSYS; ++signal) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const auto before = handlers();
  RunRanks(Ranks::kProcesses, 2, [&](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> communicator = Connect(Ranks::kProcesses, *peers);
    EXPECT_EQ(handlers(), before);
  });
}

}  // namespace
}  // namespace sluice
