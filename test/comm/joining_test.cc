// Who may join a job, and where its ranks meet.
#include <netinet/in.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "comm/control/frame.h"
#include "comm/control/peers.h"
#include "gtest/gtest.h"
#include "test/comm/child_process.h"
#include "test/comm/ranks.h"

namespace sluice {
namespace {

using enum absl::StatusCode;
using std::chrono::milliseconds;

// Each on a thread of its own, all at once.
std::vector<absl::Status> JoinAll(const std::vector<RankEnvironment>& environments,
                                  const RankBody& body = ExpectGather) {
  std::vector<absl::Status> statuses(environments.size());
  std::vector<std::jthread> threads(environments.size());
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      absl::StatusOr<std::unique_ptr<Peers>> peers = JoinPeers(environments[i]);
      statuses[i] = peers.status();
      if (peers.ok()) body(*peers);
    });
  }
  threads.clear();
  return statuses;
}

void ExpectAllJoin(const std::vector<RankEnvironment>& environments, const RankBody& body = ExpectGather) {
  for (const absl::Status& status : JoinAll(environments, body)) EXPECT_EQ(status, absl::OkStatus());
}

TEST(Joining, RanksMayMeetAgain) {
  const TestJob job(3);
  std::vector<std::jthread> threads(3);
  for (int rank = 0; rank < 3; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      for (int meeting = 0; meeting < 5; ++meeting) job.Run(rank, ExpectGather);
    });
  }
}

TEST(Joining, JoiningEndsAtTheDeadlineAndNamesTheMissing) {
  const TestJob job(4);
  const std::jthread one([&] {
    EXPECT_PRED3(IsError, JoinPeers(job.Environment(1)).status(), kInternal, "ranks 2, 3 did not join");
  });
  RankEnvironment environment = job.Environment(0);
  environment.join_timeout = milliseconds(1000);
  EXPECT_PRED3(IsError, JoinPeers(environment).status(), kInternal, "ranks 2, 3 did not join within 1 s");
}

TEST(Joining, RankZeroMayComeLateAndBindThePortItself) {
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

TEST(Joining, ABusyPortIsRefused) {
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

TEST(Joining, StrangersAreTurnedAwayBeforeAndAfterTheStart) {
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
  };
  const std::jthread zero([&] { job.Run(0, ExpectGather); });
  intrude();
  job.Run(1, [&](std::unique_ptr<Peers>& peers) {
    intrude();
    ExpectGather(peers);
  });
  for (const int fd : sockets) close(fd);
}

TEST(Joining, OneNodeIgnoresMasterAddrAndSeveralNeedAToken) {
  const TestJob job(2);
  std::vector<RankEnvironment> ranks = {job.Environment(0), job.Environment(1)};
  for (RankEnvironment& rank : ranks) {
    rank.master_addr = "127.0.0.9";
    rank.token = "";
  }
  ExpectAllJoin(ranks);
  ranks[0].local_size = 1;
  EXPECT_PRED3(IsError, JoinPeers(ranks[0]).status(), kInvalidArgument, "SLUICE_JOB_TOKEN");
}

TEST(Joining, AllLearnHowTheRanksLieOnTheNodes) {
  for (const auto& [nodes, ranks_per_host] :
       {std::pair{"aabb", 2}, {"abab", 1}, {"aaab", 1}, {"aaaabb", 2}}) {
    const TestJob job(static_cast<int>(std::strlen(nodes)), 1);
    std::vector<RankEnvironment> ranks;
    for (int rank = 0; nodes[rank] != 0; ++rank) ranks.emplace_back(job.Environment(rank)).node = nodes[rank];
    ExpectAllJoin(ranks, [&](std::unique_ptr<Peers>& peers) {
      for (int rank = 0; rank < peers->size(); ++rank) EXPECT_EQ(peers->NodeOf(rank), nodes[rank] - 'a');
      EXPECT_EQ(RanksPerHost(*peers), ranks_per_host) << nodes;
    });
  }
}

TEST(Joining, EachRankLearnsHowManyOnItsNodeShareItsCores) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  if (cores.size() < 2) GTEST_SKIP() << "it needs two cores";
  // Two nodes of three ranks. A mask's bits stand for the first two cores.
  constexpr std::array kMasks = {1, 1, 2, 1, 2, 3};
  constexpr std::array kSharing = {2, 2, 1, 2, 2, 3};
  const TestJob job(6, 3);
  std::vector<std::jthread> threads(6);
  for (int rank = 0; rank < 6; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      cpu_set_t own{};
      for (const int bit : {0, 1}) {
        if ((kMasks[rank] >> bit & 1) != 0) CPU_SET(cores[bit], &own);
      }
      ASSERT_EQ(sched_setaffinity(0, sizeof own, &own), 0);
      job.Run(rank,
              [&](std::unique_ptr<Peers>& peers) { EXPECT_EQ(peers->RanksSharingCores(), kSharing[rank]); });
    });
  }
}

TEST(Joining, ALackOfDescriptorsIsNamedAndASoftLimitIsRaised) {
  for (const auto& [rank, may_raise] : {std::pair(0, false), {1, false}, {0, true}}) {
    const TestJob job(3);
    ChildProcess child([&] {
      RankEnvironment environment = job.Environment(rank);
      environment.join_timeout = milliseconds(20);
      // One is left.
      const int first_free = dup(0);
      close(first_free);
      const rlimit limit = {first_free + 1UL, first_free + (may_raise ? 100UL : 1UL)};
      setrlimit(RLIMIT_NOFILE, &limit);
      EXPECT_PRED3(IsError, JoinPeers(environment).status(), kInternal,
                   may_raise ? "did not join" : "cannot meet the other ranks: Too many open files");
      return 0;
    });
    EXPECT_EQ(child.Wait(), 0) << child.output();
  }
}

TEST(Joining, WithAPublicTokenOnlyTheSameUserJoinsOnOneNode) {
  if (geteuid() != 0) GTEST_SKIP() << "it needs root, to be two users";
  constexpr uid_t kNobody = 65534;
  const TestJob job(2);
  const auto join = [&](int rank, bool checks) {
    RankEnvironment environment = job.Environment(rank);
    environment.token_is_public = checks;
    if (rank == 1 && !checks) environment.join_timeout = milliseconds(300);
    return JoinPeers(environment).status();
  };
  ChildProcess zero([&] { return join(0, true).ok() ? 0 : 1; });
  ChildProcess neighbour([&] {
    if (setuid(kNobody) != 0) return 1;
    EXPECT_PRED3(IsError, join(1, true), kInvalidArgument, "belongs to another job");
    EXPECT_PRED3(IsError, join(1, false), kInternal, "rank 0 did not answer");
    return 0;
  });
  const int status = neighbour.Wait();
  if (status == 1) GTEST_SKIP() << "this namespace has one user";
  EXPECT_EQ(status, 0) << neighbour.output();
  EXPECT_EQ(join(1, true), absl::OkStatus());
  EXPECT_EQ(zero.Wait(), 0);
}

TEST(Joining, OwnRanksThatDoNotFitFailBothSides) {
  const TestJob job(3);
  RankEnvironment larger = job.Environment(1);
  larger.size = larger.local_size = 4;
  for (const absl::Status& status : JoinAll({job.Environment(0), larger}))
    EXPECT_PRED3(IsError, status, kInvalidArgument, "has a WORLD_SIZE of 4, but rank 0");
  for (const absl::Status& status : JoinAll({job.Environment(0), job.Environment(1), job.Environment(1)}))
    EXPECT_PRED3(IsError, status, kInvalidArgument, "already has a rank 1");
}

TEST(Joining, RanksOfDifferentAttemptsNeverMeet) {
  const TestJob job(2);
  const auto restarted = [&](int rank) {
    RankEnvironment environment = job.Environment(rank);
    environment.attempt = 1;
    return environment;
  };
  {
    const std::jthread zero([&] { ExpectAllJoin({restarted(0)}); });
    EXPECT_PRED3(IsError, JoinPeers(job.Environment(1)).status(), kInternal, "left over from attempt 0");
    ExpectAllJoin({restarted(1)});
  }
  const std::jthread early([&] { ExpectAllJoin({restarted(1)}); });
  EXPECT_PRED3(IsError, JoinPeers(job.Environment(0)).status(), kInternal, "has been restarted");
  ExpectAllJoin({restarted(0)});
}

// Holds all the ports that a job may call but the last few, as servers that never speak.
TEST(Joining, TwoJobsMeetBesideTheirLaunchersStoreAndOtherServers) {
  constexpr size_t kFreePorts = 4;
  std::vector<int> servers;
  RankEnvironment base;
  do {
    for (const int fd : std::exchange(servers, {})) close(fd);
    base = {.size = 2, .local_size = 2, .master_port_is_taken = true};
    servers.push_back(ListenOnLoopback(base.master_port));
    for (int port : MeetingPorts(base)) servers.push_back(ListenOnLoopback(port));
  } while (std::ranges::count(servers, -1) > 0);
  for (size_t i = 0; i < kFreePorts; ++i, servers.pop_back()) close(servers.back());

  std::vector<RankEnvironment> ranks(4, base);
  for (int i = 0; i < 4; ++i) {
    ranks[i].rank = i % 2;
    ranks[i].token = i < 2 ? "first" : "second";
  }
  std::vector<std::jthread> jobs;
  for (const int first : {0, 2}) {
    jobs.emplace_back([&, first] {
      const std::string& token = ranks[first].token;
      ExpectAllJoin({ranks[first], ranks[first + 1]}, [&](std::unique_ptr<Peers>& peers) {
        EXPECT_EQ(peers->AllGather(token).value(), std::vector(2, token));
      });
    });
  }
  jobs.clear();

  EXPECT_EQ(accept(servers[0], nullptr, nullptr), -1) << "a rank called the store";
  const int call = accept(servers[1], nullptr, nullptr);
  char byte = 0;
  EXPECT_EQ(recv(call, &byte, 1, 0), 0) << "a rank spoke first";
  servers.push_back(call);
  for (const int fd : servers) close(fd);
}

TEST(Joining, AServerWithoutTheTokenNeitherLearnsItNorPassesForRankZero) {
  const TestJob job(2);
  const RankEnvironment one = job.Environment(1);
  const std::jthread rank(
      [&] { EXPECT_PRED3(IsError, JoinPeers(one).status(), kInvalidArgument, "belongs to another job"); });
  int call = -1;
  while ((call = accept(one.listen_fd, nullptr, nullptr)) < 0) std::this_thread::sleep_for(milliseconds(1));
  const auto say = [&](Frame::Type type, const std::string& payload) {
    const std::string bytes = Encode(Frame{type, 0, payload});
    EXPECT_EQ(send(call, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  };
  say(Frame::Type::kChallenge, "sluice 5\nnonce");
  std::string heard(kMaxHandshakeBytes, '\0');
  heard.resize(recv(call, heard.data(), heard.size(), 0));
  EXPECT_EQ(heard.find(one.token), std::string::npos);
  // The rank's own proof, sent back.
  say(Frame::Type::kWelcome, heard.substr(kFrameHeaderBytes, 32));
  close(call);
}

TEST(Frames, ComeWholeOrNotAtAllAndTooLongOnesAreRefusedByTheirHeader) {
  const std::string wire("\0\0\0\5\0\0\1\2\0\0\0\3abc", 15);
  EXPECT_EQ(Encode(Frame{Frame::Type::kMessage, 258, "abc"}), wire);
  for (size_t size = 0; size < wire.size(); ++size) {
    std::string part = wire.substr(0, size);
    EXPECT_FALSE(TakeFrame(part, 3).value().has_value());
    EXPECT_EQ(TakeFrame(part, 2).ok(), size < kFrameHeaderBytes);
  }
  std::string bytes = wire + "next";
  const Frame frame = TakeFrame(bytes, 3).value().value();
  EXPECT_EQ(std::tie(frame.rank, frame.payload, bytes), std::tuple(258, "abc", "next"));
}

}  // namespace
}  // namespace sluice
