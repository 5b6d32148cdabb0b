// Runs one function on every rank of a job.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/control/peers.h"

namespace sluice {

// A rank leaves when its body returns, or earlier by resetting the pointer.
using RankBody = std::function<void(std::unique_ptr<Peers>& peers)>;

// A socket that listens on 127.0.0.1, at a free port if `port` is 0, which it then sets. -1 if that is busy.
int ListenOnLoopback(int& port);

// Holds a loopback port for one job, as the launcher does.
class TestJob {
 public:
  explicit TestJob(int size, int ranks_per_node = 0);  // By default all are on one node.
  TestJob(const TestJob&) = delete;
  TestJob& operator=(const TestJob&) = delete;
  ~TestJob();

  RankEnvironment Environment(int rank) const;
  // Joins as that rank, and then runs the body.
  void Run(int rank, const RankBody& body) const;

 private:
  RankEnvironment environment_;
};

// The last are processes that the job takes for nodes of their own.
enum class Ranks { kThreads, kThreadsOverTcp, kProcesses, kNodes };

// A process must print nothing and exit normally, except that rank `killed` must die of SIGKILL.
void RunRanks(Ranks kind, int size, const RankBody& body, int killed = -1);

absl::Status AwaitFailure(const Peers& peers);
void ExpectGather(std::unique_ptr<Peers>& peers);

// For EXPECT_PRED3.
bool IsError(const absl::Status& status, absl::StatusCode code, const std::string& text);

}  // namespace sluice
