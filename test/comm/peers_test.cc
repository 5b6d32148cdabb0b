#include "comm/peers.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <latch>
#include <map>
#include <thread>

#include "core/status.h"
#include "gtest/gtest.h"
#include "test/comm/ranks.h"

namespace sluice {
namespace {

using enum absl::StatusCode;
using std::chrono::milliseconds;
using Variables = std::map<std::string, std::string>;

absl::StatusOr<RankEnvironment> ReadWith(const Variables& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  absl::StatusOr<RankEnvironment> environment = ReadRankEnvironment();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return environment;
}

Variables WithMaster(Variables variables) {
  variables.insert({{"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "2950"}});
  return variables;
}

TEST(RankEnvironment, IsOneRankUnlessSeveralWereStarted) {
  // The second is sbatch without srun.
  for (const Variables& variables : {Variables{}, Variables{{"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}},
                                     Variables{{"RANK", "0"}, {"WORLD_SIZE", "1"}}}) {
    const absl::StatusOr<RankEnvironment> environment = ReadWith(variables);
    ASSERT_EQ(environment.status(), absl::OkStatus());
    EXPECT_EQ(environment->size, 1);
    EXPECT_EQ((*JoinPeers(*environment))->AllGather("alone").value(), std::vector<std::string>{"alone"});
  }
}

TEST(RankEnvironment, ReadsEachLaunchersVariables) {
  for (const Variables& variables :
       {Variables{{"RANK", "2"}, {"WORLD_SIZE", "3"}},
        Variables{{"RANK", "2"}, {"WORLD_SIZE", "3"}, {"LOCAL_WORLD_SIZE", "3"}, {"MASTER_ADDR", "gpu03"}},
        Variables{{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}},
        Variables{{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}},
        Variables{{"SLURM_PROCID", "2"}, {"SLURM_STEP_NUM_TASKS", "3"}}}) {
    const absl::StatusOr<RankEnvironment> read = ReadWith(WithMaster(variables));
    ASSERT_EQ(read.status(), absl::OkStatus());
    EXPECT_EQ(std::tie(read->rank, read->size, read->local_rank, read->local_size, read->master_port),
              std::tuple(2, 3, 2, 3, 2950));
  }
}

TEST(RankEnvironment, NamesWhatIsMissingOrMalformed) {
  const std::vector<std::pair<Variables, std::string>> cases = {
      {{{"RANK", "1"}}, "RANK is 1, so WORLD_SIZE must be set"},
      {{{"WORLD_SIZE", "2"}}, "so RANK must be set"},
      {{{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is \"2\", but must be a whole number from 0 to 1"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "two"}}, "WORLD_SIZE is \"two\""},
      {{{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "2"}}, "so MASTER_ADDR must be set"},
      {WithMaster({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "70000"}}),
       "MASTER_PORT is \"70000\""},
      {WithMaster({{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}}), "one host"},
      {WithMaster({{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "gpu03"}}), "one host"},
  };
  for (const auto& [variables, message] : cases) {
    EXPECT_PRED3(IsError, ReadWith(variables).status(), kInvalidArgument, message);
  }
}

absl::Status AwaitFailure(const Peers& peers) {
  while (peers.status().ok()) std::this_thread::sleep_for(milliseconds(1));
  return peers.status();
}

void ExpectGather(std::unique_ptr<Peers>& peers) {
  const absl::StatusOr<std::vector<std::string>> all = peers->AllGather(absl::StrCat(peers->rank()));
  ASSERT_EQ(all.status(), absl::OkStatus());
  for (int rank = 0; rank < peers->size(); ++rank) EXPECT_EQ(all->at(rank), absl::StrCat(rank));
}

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
    std::latch left(3);
    std::latch checked(2);
    RunRanks(GetParam(), 3, [&](std::unique_ptr<Peers>& peers) {
      if (peers->rank() == leaver) peers.reset();
      left.arrive_and_wait();
      if (peers == nullptr) return;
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

TEST(TcpPeers, RanksMayMeetAgain) {
  const TestJob job(3);
  std::vector<std::jthread> threads(3);
  for (int rank = 0; rank < 3; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      for (int meeting = 0; meeting < 5; ++meeting) job.Run(rank, ExpectGather);
    });
  }
}

TEST(TcpPeers, JoiningEndsAtTheDeadlineAndNamesTheMissing) {
  const TestJob job(4);
  const std::jthread one([&] {
    EXPECT_PRED3(IsError, JoinPeers(job.Environment(1)).status(), kInternal, "ranks 2, 3 did not join");
  });
  RankEnvironment environment = job.Environment(0);
  environment.join_timeout = milliseconds(1000);
  EXPECT_PRED3(IsError, JoinPeers(environment).status(), kInternal, "ranks 2, 3 did not join within 1 s");
}

TEST(TcpPeers, RankZeroMayComeLateAndBindThePortItself) {
  RankEnvironment zero = TestJob(2).Environment(0);
  zero.listen_fd = -1;
  RankEnvironment one = zero;
  one.rank = 1;
  RankEnvironment impatient = one;
  impatient.join_timeout = milliseconds(30);
  EXPECT_PRED3(IsError, JoinPeers(impatient).status(), kInternal, "rank 0 did not answer");

  const std::jthread early([&] { EXPECT_EQ(JoinPeers(one).status(), absl::OkStatus()); });
  std::this_thread::sleep_for(milliseconds(50));
  EXPECT_EQ(JoinPeers(zero).status(), absl::OkStatus());
}

TEST(TcpPeers, ABusyPortIsRefused) {
  const TestJob other(2);
  RankEnvironment environment = other.Environment(0);
  environment.listen_fd = -1;
  EXPECT_PRED3(IsError, JoinPeers(environment).status(), kInvalidArgument, "Address already in use");
}

int ConnectAndSend(int port, const std::string& bytes) {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return fd;
}

TEST(TcpPeers, StrangersAreTurnedAwayBeforeAndAfterTheStart) {
  const TestJob job(2);
  std::vector<int> sockets;
  const auto intrude = [&] {
    const std::string oversized_hello = std::string(8, '\0') + "\xff\xff\xff\xff";
    for (int repeat = 0; repeat < 20; ++repeat) {
      for (const std::string& bytes :
           {std::string(), std::string("GET / HTTP/1.1\r\n\r\n"), oversized_hello}) {
        sockets.push_back(ConnectAndSend(job.Environment(0).master_port, bytes));
      }
    }
    RankEnvironment wrong_token = job.Environment(1);
    wrong_token.token = "theirs";
    EXPECT_PRED3(IsError, JoinPeers(wrong_token).status(), kInvalidArgument, "belongs to another job");
    RankEnvironment wrong_size = job.Environment(2);
    wrong_size.size = 3;
    EXPECT_PRED3(IsError, JoinPeers(wrong_size).status(), kInvalidArgument, "belongs to another job");
  };
  const std::jthread zero([&] { job.Run(0, ExpectGather); });
  intrude();
  job.Run(1, [&](std::unique_ptr<Peers>& peers) {
    intrude();
    ExpectGather(peers);
  });
  for (const int fd : sockets) close(fd);
}

}  // namespace
}  // namespace sluice
