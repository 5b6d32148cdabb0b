#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace sluice {

// Threads for items of uneven cost, which they take one at a time. They sleep when there are none, since the
// cores are needed for training.
class ThreadTeam {
 public:
  // `member` is below the team's size, and no two calls that overlap have the same.
  using Work = absl::FunctionRef<absl::Status(int member, int64_t item)>;

  // The caller of Run is one of the `members`.
  static absl::StatusOr<std::unique_ptr<ThreadTeam>> Start(int members);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  // For one caller at a time. Gives the error of the first item that has one; later items may be left undone.
  absl::Status Run(int64_t items, Work work);

 private:
  ThreadTeam() = default;
  void Serve(int member);
  void TakeItems(int member, std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable idle_;
  const Work* work_ = nullptr;
  int64_t next_ = 0;
  int64_t end_ = 0;  // An item that fails becomes the end.
  int busy_ = 0;
  absl::Status status_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace sluice
