#include "comm/control/peers.h"

#include <csignal>
#include <deque>
#include <iostream>
#include <latch>
#include <thread>

#include "core/base/status.h"
#include "gmock/gmock.h"
#include "test/comm/child_process.h"
#include "test/comm/ranks.h"

namespace sluice {
namespace {

using enum absl::StatusCode;
using std::chrono::milliseconds;

class PeersTest : public testing::TestWithParam<Ranks> {};
INSTANTIATE_TEST_SUITE_P(, PeersTest, testing::Values(Ranks::kThreads, Ranks::kThreadsOverTcp));

TEST_P(PeersTest, GathersEmptyAndLargeMessagesInRankOrder) {
  RunRanks(GetParam(), 3, [](std::unique_ptr<Peers>& peers) {
    for (int round = 0; round < 100; ++round) ExpectGather(peers);
    const auto message = [](int rank) { return std::string(rank * 5'000'001, static_cast<char>(rank)); };
    const std::vector<std::string> all = peers->AllGather(message(peers->rank())).value();
    for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(all[rank] == message(rank));
  });
}

// Rank 0 holds most of these back, and sends equal neighbours once.
TEST_P(PeersTest, GathersFromManyRanks) {
  constexpr int kMany = 21;
  RunRanks(GetParam(), kMany, [](std::unique_ptr<Peers>& peers) {
    for (int run = 1; run <= kMany; run += 4) {
      const auto message = [&](int rank) { return std::string(rank / run, 'x'); };
      const std::vector<std::string> all = peers->AllGather(message(peers->rank())).value();
      for (int rank = 0; rank < kMany; ++rank) EXPECT_EQ(all.at(rank), message(rank));
    }
    if (peers->rank() == kMany - 1) return peers->Fail(Invalid("the last rank fails"));
    EXPECT_EQ(peers->AllGather("").status(), Invalid("the last rank fails"));
  });
}

TEST_P(PeersTest, TheFirstFailureReachesAllAndHidesNoEarlierGather) {
  for (int round = 0; round < 12; ++round) {
    RunRanks(GetParam(), 4, [failing = round % 4](std::unique_ptr<Peers>& peers) {
      ExpectGather(peers);
      if (peers->rank() == failing) {
        peers->Fail(Invalid("label 10 is out of range"));
        peers->Fail(Failed("a consequence"));
        return;
      }
      EXPECT_EQ(peers->AllGather("").status(), Invalid("label 10 is out of range"));
      EXPECT_EQ(peers->status(), Invalid("label 10 is out of range"));
    });
  }
}

TEST_P(PeersTest, ARankThatFinishesFailsOnlyThoseWhoWaitForIt) {
  for (const int leaver : {0, 2}) {
    std::latch checked(2);
    RunRanks(GetParam(), 3, [&](std::unique_ptr<Peers>& peers) {
      if (peers->rank() == leaver) return;
      while (!peers->HasLeft(leaver)) std::this_thread::sleep_for(milliseconds(1));
      std::this_thread::sleep_for(milliseconds(50));
      EXPECT_EQ(peers->status(), absl::OkStatus());
      checked.arrive_and_wait();
      EXPECT_PRED3(IsError, peers->AllGather("").status(), kInternal,
                   absl::StrCat("rank ", leaver, " finished while"));
    });
  }
}

TEST(TcpPeers, AKilledRankIsNamedOnAllOthers) {
  for (const int victim : {0, 2}) {
    const auto body = [&](std::unique_ptr<Peers>& peers) {
      if (peers->rank() == victim) raise(SIGKILL);
      EXPECT_PRED3(IsError, AwaitFailure(*peers), kInternal, absl::StrCat("connection to rank ", victim));
    };
    RunRanks(Ranks::kProcesses, 3, body, victim);
  }
}

TEST(TcpPeers, RanksThatOutliveRankZeroStillHearOfEachOther) {
  const auto body = [](std::unique_ptr<Peers>& peers) {
    if (peers->rank() == 0) return;
    while (!peers->HasLeft(0)) std::this_thread::sleep_for(milliseconds(1));
    if (peers->rank() == 2) raise(SIGKILL);
    EXPECT_PRED3(IsError, AwaitFailure(*peers), kInternal, "connection to rank 2");
  };
  RunRanks(Ranks::kProcesses, 3, body, 2);
}

// Three processes, which print how the job failed. Rank 0 has a far shorter timeout than rank 1.
class HeartbeatTest : public testing::Test {
 protected:
  static constexpr milliseconds kTimeout{600};

  HeartbeatTest() {
    for (int rank = 0; rank < 3; ++rank) {
      ranks_.emplace_back([&] {
        job_.Run(rank, [&](std::unique_ptr<Peers>& peers) {
          peers->SetTimeout(rank == 1 ? 1000 : std::chrono::duration<double>(kTimeout).count());
          std::cout << "ready\n" << std::flush;
          std::cout << AwaitFailure(*peers) << '\n' << std::flush;
        });
        return 0;
      });
    }
    for (ChildProcess& rank : ranks_) EXPECT_TRUE(rank.AwaitOutput("ready"));
  }

  void ExpectReport(int rank, const std::string& pattern) {
    EXPECT_EQ(ranks_[rank].Wait(), 0);
    EXPECT_THAT(ranks_[rank].output(), testing::ContainsRegex(pattern));
  }

  TestJob job_{3};
  std::deque<ChildProcess> ranks_;
};

TEST_F(HeartbeatTest, AFrozenRankIsNamedWithItsHostAndLearnsWhyOnWaking) {
  kill(ranks_[1].pid(), SIGSTOP);
  for (const int rank : {0, 2, 1}) {
    if (rank == 1) kill(ranks_[1].pid(), SIGCONT);
    ExpectReport(rank, "DEADLINE_EXCEEDED: rank 0 on .+ has not heard from rank 1 on .+ for 0.6 s");
  }
}

TEST_F(HeartbeatTest, AFrozenRankZeroIsNamed) {
  kill(ranks_[0].pid(), SIGSTOP);
  ExpectReport(2, "rank 2 on .+ has not heard from rank 0 on .+ for 0.6 s");
}

TEST_F(HeartbeatTest, NeitherBusyRanksNorAJobSuspendedAsAWholeFail) {
  for (const int signal : {SIGSTOP, SIGCONT}) {
    for (const ChildProcess& rank : ranks_) {
      kill(rank.pid(), signal);
      std::this_thread::sleep_for(milliseconds(10));
    }
    std::this_thread::sleep_for(kTimeout * 3 / 2);
  }
  // The first failure wins, so this shows that there was none before.
  kill(ranks_[1].pid(), SIGKILL);
  for (const int rank : {0, 2}) ExpectReport(rank, "lost the connection to rank 1");
}

}  // namespace
}  // namespace sluice
