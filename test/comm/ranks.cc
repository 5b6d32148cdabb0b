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

TestJob::TestJob(int size) {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  EXPECT_TRUE(bind(fd, generic, length) == 0 && listen(fd, SOMAXCONN) == 0 &&
              getsockname(fd, generic, &length) == 0);
  environment_ = {.size = size,
                  .local_size = size,
                  .master_port = ntohs(address.sin_port),
                  .token = "ours",
                  .listen_fd = fd,
                  .join_timeout = std::chrono::seconds(30)};
}

TestJob::~TestJob() { close(environment_.listen_fd); }

RankEnvironment TestJob::Environment(int rank) const {
  RankEnvironment environment = environment_;
  environment.rank = environment.local_rank = rank;
  return environment;
}

void TestJob::Run(int rank, const RankBody& body) const {
  absl::StatusOr<std::unique_ptr<Peers>> peers = JoinPeers(Environment(rank));
  ASSERT_EQ(peers.status(), absl::OkStatus());
  body(*peers);
}

namespace {

void RunProcesses(int size, const RankBody& body, int killed) {
  const TestJob job(size);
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
  if (kind == Ranks::kProcesses) {
    RunProcesses(size, body, killed);
    return;
  }
  const TestJob job(size);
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

bool IsError(const absl::Status& status, absl::StatusCode code, const std::string& text) {
  return status.code() == code && status.message().find(text) != std::string::npos;
}

}  // namespace sluice
