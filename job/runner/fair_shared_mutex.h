#pragma once

#include <mutex>
#include <shared_mutex>

namespace sluice {

// A shared mutex whose writer cannot be starved by readers that follow each other without a gap.
class FairSharedMutex {
 public:
  std::shared_lock<std::shared_mutex> Share() {
    const std::lock_guard turn(queue_);
    return std::shared_lock(mutex_);
  }
  std::unique_lock<std::shared_mutex> Own() {
    const std::lock_guard turn(queue_);
    return std::unique_lock(mutex_);
  }

 private:
  std::mutex queue_;
  std::shared_mutex mutex_;
};

}  // namespace sluice
