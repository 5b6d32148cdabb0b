// Runs one function on every rank of a job.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/peers.h"

namespace sluice {

// A rank leaves when its body returns, or earlier by resetting the pointer.
using RankBody = std::function<void(std::unique_ptr<Peers>& peers)>;

// Holds a loopback port for one job, as the launcher does.
class TestJob {
 public:
  explicit TestJob(int size);
  TestJob(const TestJob&) = delete;
  TestJob& operator=(const TestJob&) = delete;
  ~TestJob();

  RankEnvironment Environment(int rank) const;
  // Joins as that rank, and then runs the body.
  void Run(int rank, const RankBody& body) const;

 private:
  RankEnvironment environment_;
};

enum class Ranks { kThreads, kThreadsOverTcp, kProcesses };

// A process must print nothing and exit normally, except that rank `killed` must die of SIGKILL.
void RunRanks(Ranks kind, int size, const RankBody& body, int killed = -1);

// For EXPECT_PRED3.
bool IsError(const absl::Status& status, absl::StatusCode code, const std::string& text);

}  // namespace sluice
