#include "test/comm/ranks.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <thread>

#include "gtest/gtest.h"
#include "test/comm/child_process.h"

namespace sluice {

int ListenOnLoopback(int& port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (bind(fd, generic, length) != 0 || listen(fd, SOMAXCONN) != 0 ||
      getsockname(fd, generic, &length) != 0) {
    close(fd);
    return -1;
  }
  port = ntohs(address.sin_port);
  return fd;
}

TestJob::TestJob(int size, int ranks_per_node)
    : environment_{.size = size,
                   .local_size = ranks_per_node > 0 ? ranks_per_node : size,
                   .master_addr = "127.0.0.1",
                   .token = "our secret",
                   .join_timeout = std::chrono::seconds(30)} {
  environment_.listen_fd = ListenOnLoopback(environment_.master_port);
  EXPECT_GE(environment_.listen_fd, 0);
}

TestJob::~TestJob() { close(environment_.listen_fd); }

RankEnvironment TestJob::Environment(int rank) const {
  RankEnvironment environment = environment_;
  environment.rank = rank;
  environment.local_rank = rank % environment.local_size;
  environment.node = std::to_string(rank / environment.local_size);
  return environment;
}

void TestJob::Run(int rank, const RankBody& body) const {
  absl::StatusOr<std::unique_ptr<Peers>> peers = JoinPeers(Environment(rank));
  ASSERT_EQ(peers.status(), absl::OkStatus());
  body(*peers);
}

namespace {

void RunProcesses(const TestJob& job, int size, const RankBody& body, int killed) {
  std::deque<ChildProcess> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&] {
      job.Run(rank, body);
      return 0;
    });
  }
  for (int rank = 0; rank < size; ++rank) {
    EXPECT_EQ(ranks[rank].Wait(), rank == killed ? -SIGKILL : 0) << "rank " << rank;
    EXPECT_EQ(ranks[rank].output(), "") << "rank " << rank;
  }
}

}  // namespace

void RunRanks(Ranks kind, int size, const RankBody& body, int killed) {
  const TestJob job(size, kind == Ranks::kNodes ? 1 : size);
  if (kind == Ranks::kProcesses || kind == Ranks::kNodes) {
    RunProcesses(job, size, body, killed);
    return;
  }
  std::vector<std::unique_ptr<Peers>> peers = InProcessPeers(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      if (kind == Ranks::kThreads) {
        body(peers[rank]);
        peers[rank].reset();
      } else {
        job.Run(rank, body);
      }
    });
  }
}

absl::Status AwaitFailure(const Peers& peers) {
  while (peers.status().ok()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return peers.status();
}

void ExpectGather(std::unique_ptr<Peers>& peers) {
  const absl::StatusOr<std::vector<std::string>> all = peers->AllGather(std::to_string(peers->rank()));
  ASSERT_EQ(all.status(), absl::OkStatus());
  for (int rank = 0; rank < peers->size(); ++rank) EXPECT_EQ(all->at(rank), std::to_string(rank));
}

bool IsError(const absl::Status& status, absl::StatusCode code, const std::string& text) {
  return status.code() == code && status.message().find(text) != std::string::npos;
}

}  // namespace sluice
