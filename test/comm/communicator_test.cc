#include <sys/resource.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <optional>
#include <random>
#include <thread>

#include "comm/cpu/cpu_communicators.h"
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

TEST_P(CommunicatorTest, EveryRankGetsTheBitsOfASumInRankOrderWhateverUccIsTold) {
  constexpr int kMostTerms = 140'000;
  std::vector<std::vector<float>> terms;
  std::vector<float> expected(kMostTerms);
  for (const int size : {2, 3, 4, 5, 8}) {
    while (std::ssize(terms) < size) {
      terms.push_back(Terms(static_cast<int>(terms.size()), kMostTerms));
      for (int i = 0; i < kMostTerms; ++i) expected[i] += terms.back()[i];
    }
    RunRanks(GetParam(), size, [&](std::unique_ptr<Peers>& peers) {
      if (GetParam() != Ranks::kThreads) {
        for (const char* name : {"UCC_TL_UCP_KN_RADIX", "UCC_TL_UCP_ALLREDUCE_KN_RADIX",
                                 "UCC_TL_UCP_ALLREDUCE_SRA_KN_RADIX", "UCC_TL_UCP_BCAST_KN_RADIX"}) {
          setenv(name, "4", /*replace=*/1);
        }
        setenv("UCC_TL_UCP_TUNE", "allreduce:@dbt#bcast:@dbt", /*replace=*/1);
      }
      const std::unique_ptr<Communicator> communicator = Create(*peers);
      for (const int count : {0, 101, 5000, kMostTerms}) {
        std::vector<float> values(terms[peers->rank()].begin(), terms[peers->rank()].begin() + count);
        ASSERT_EQ(Sum(*communicator, values), absl::OkStatus());
        EXPECT_TRUE(std::equal(values.begin(), values.end(), expected.begin()))
            << count << " terms on " << size << " ranks";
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
    const CutTensor tensor{values.data(), values.data(), std::ssize(values), sizeof(float)};
    UnusedStream stream;
    EXPECT_PRED3(
        IsError,
        Connect(Ranks::kThreads, *peers)->ReduceScatter(stream, kDataAxis, {&tensor, 1}, DType::kF32),
        kInternal, "rank 0 sent 4 bytes to rank 1, which expected 8");
  });
}

enum class Collective : uint8_t { kAllReduce, kAllGather, kReduceScatter, kExchange };

// Among three ranks, each of which gives `count` ones to each. Fails the test if it succeeds with a wrong
// result.
absl::Status RunAndCheck(Collective collective, Communicator& communicator, int rank, int64_t count) {
  UnusedStream stream;
  std::vector<float> ones(3 * count, 1);
  std::vector<float> result(collective == Collective::kAllGather ? 3 * count : count,
                            collective == Collective::kAllReduce ? 1 : 0);
  const CutTensor tensor{ones.data(), result.data(), 3 * count, sizeof(float)};
  const std::array<Message, 2> ring = {
      {{(rank + 1) % 3, ones.data(), 4 * count, true}, {(rank + 2) % 3, result.data(), 4 * count, false}}};
  const auto run = [&] {
    if (collective == Collective::kAllReduce) return Sum(communicator, result);
    if (collective == Collective::kAllGather) return communicator.AllGather(stream, kDataAxis, {&tensor, 1});
    if (collective == Collective::kExchange) return communicator.Exchange(stream, kDataAxis, ring);
    return communicator.ReduceScatter(stream, kDataAxis, {&tensor, 1}, DType::kF32);
  };
  absl::Status status = run();
  const float right =
      collective == Collective::kAllReduce || collective == Collective::kReduceScatter ? 3 : 1;
  EXPECT_TRUE(!status.ok() || std::ranges::count(result, right) == std::ssize(result));
  return status;
}

// Hears of a failure late, as over a slower network than the tensors'. Otherwise that news would nearly
// always come before a broken connection could spoil a result.
class LateToHear final : public Peers {
 public:
  explicit LateToHear(Peers& real) : real_(real) {}

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  int NodeOf(int rank) const override { return real_.NodeOf(rank); }
  absl::StatusOr<std::vector<std::string>> AllGatherOn(Channel channel, const std::string& message) override {
    return real_.AllGatherOn(channel, message);
  }
  bool IsCalled(Channel channel) const override { return real_.IsCalled(channel); }
  void SetTimeout(double seconds) override { real_.SetTimeout(seconds); }
  double timeout_seconds() const override { return real_.timeout_seconds(); }
  void Fail(const absl::Status& status) override {
    real_.Fail(status);
    polls_since_failure_ = kDeafPolls;
  }
  absl::Status status() const override {
    return real_.status().ok() || ++polls_since_failure_ < kDeafPolls ? absl::OkStatus() : real_.status();
  }

 private:
  static constexpr int kDeafPolls = 100;

  Peers& real_;
  mutable std::atomic<int> polls_since_failure_ = 0;
};

void KillARankDuring(Collective collective, Ranks kind, int64_t count, int victim) {
  SCOPED_TRACE(testing::Message() << "collective " << static_cast<int>(collective) << " of " << count);
  const auto body = [&](std::unique_ptr<Peers>& real) {
    // As a site may have them, for MPI's sake.
    for (const char* name : {"UCX_RNDV_THRESH", "UCC_UCX_RNDV_THRESH"}) setenv(name, "1", /*replace=*/1);
    LateToHear peers(*real);
    const std::unique_ptr<Communicator> communicator = Connect(kind, peers);
    ASSERT_EQ(peers.AllGather("all have one").status(), absl::OkStatus());
    const std::jthread killer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      if (peers.rank() == victim) kill(getpid(), SIGKILL);
    });
    absl::Status status;
    while (status.ok()) status = RunAndCheck(collective, *communicator, peers.rank(), count);
    EXPECT_PRED3(IsError, status, kInternal, "connection to rank " + std::to_string(victim));
  };
  RunRanks(kind, 3, body, victim);
}

TEST(UccCommunicator, ARankKilledInAnyCollectiveGivesAnErrorAndNeverAWrongResult) {
  using enum Collective;
  int round = 0;
  for (const Collective collective : {kAllReduce, kAllGather, kReduceScatter, kExchange}) {
    for (const int64_t count : {4, 30'000, 500'000})
      KillARankDuring(collective, Ranks::kNodes, count, round++ % 3);
    KillARankDuring(collective, Ranks::kProcesses, 500'000, round++ % 3);
  }
}

// The modes of the System V segments that this process has made, as the kernel lists them.
std::vector<int> ModesOfOwnSegments() {
  std::ifstream table("/proc/sysvipc/shm");
  std::vector<int> modes;
  std::string skipped;
  int mode = 0;
  for (pid_t creator = 0; table.ignore(std::numeric_limits<std::streamsize>::max(), '\n') >> skipped >>
                          skipped >> std::oct >> mode >> std::dec >> skipped >> creator;) {
    if (creator == getpid()) modes.push_back(mode & 0777);
  }
  return modes;
}

TEST(UccCommunicator, SharedMemoryIsForItsOwnerAloneAlsoWhenItGrows) {
  RunRanks(Ranks::kProcesses, 3, [](std::unique_ptr<Peers>& peers) {
    const std::unique_ptr<Communicator> communicator = Connect(Ranks::kProcesses, *peers);
    const size_t at_start = ModesOfOwnSegments().size();
    // Rank 0 has to store all of rank 1's messages while it waits for rank 2.
    UnusedStream stream;
    std::vector<char> bytes(30'000);
    const auto pass = [&](int from, int to, int times) {
      const Message message{from + to - peers->rank(), bytes.data(), std::ssize(bytes),
                            peers->rank() == from};
      for (int i = 0; i < times && (peers->rank() == from || peers->rank() == to); ++i)
        EXPECT_EQ(communicator->Exchange(stream, kDataAxis, {&message, 1}), absl::OkStatus());
    };
    if (peers->rank() == 1) pass(1, 0, 400);
    pass(1, 2, 1);
    pass(2, 0, 1);
    if (peers->rank() != 0) return;
    pass(1, 0, 400);
    const std::vector<int> modes = ModesOfOwnSegments();
    EXPECT_GT(modes.size(), at_start);
    EXPECT_EQ(modes, std::vector(modes.size(), 0600));

    const int own = shmget(IPC_PRIVATE, 1, 0640);
    EXPECT_EQ(std::ranges::count(ModesOfOwnSegments(), 0640), 1) << "the program's own are left alone";
    shmctl(own, IPC_RMID, nullptr);
  });
}

TEST(UccCommunicator, SaysSoWhenDescriptorsRunOut) {
  RunRanks(Ranks::kProcesses, 2, [](std::unique_ptr<Peers>& peers) {
    const rlimit few = {12, 12};
    if (peers->rank() == 1) setrlimit(RLIMIT_NOFILE, &few);
    const absl::StatusOr<std::unique_ptr<Communicator>> made = CreateUccCommunicator(*peers);
    if (made.ok()) (*made)->Connect(Mesh::Of(1, 1, 2, 1)).IgnoreError();
    EXPECT_PRED3(IsError, peers->status(), kInternal, "rank 1 cannot start UCC: Too many open files");
  });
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
