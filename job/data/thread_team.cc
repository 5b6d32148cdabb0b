#include "job/data/thread_team.h"

#include <system_error>
#include <utility>

#include "core/base/status.h"

namespace sluice {

absl::StatusOr<std::unique_ptr<ThreadTeam>> ThreadTeam::Start(int members) {
  std::unique_ptr<ThreadTeam> team(new ThreadTeam);
  try {
    for (int member = 1; member < members; ++member)
      team->threads_.emplace_back(&ThreadTeam::Serve, team.get(), member);
  } catch (const std::system_error& error) {
    return Failed("cannot start ", members, " threads: ", error.what());
  }
  return team;
}

ThreadTeam::~ThreadTeam() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

absl::Status ThreadTeam::Run(int64_t items, Work work) {
  std::unique_lock lock(mutex_);
  work_ = &work;
  next_ = 0;
  end_ = items;
  has_work_.notify_all();
  TakeItems(0, lock);
  idle_.wait(lock, [&] { return busy_ == 0; });
  work_ = nullptr;
  return std::exchange(status_, absl::OkStatus());
}

void ThreadTeam::Serve(int member) {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    has_work_.wait(lock, [&] { return stopping_ || next_ < end_; });
    TakeItems(member, lock);
  }
}

void ThreadTeam::TakeItems(int member, std::unique_lock<std::mutex>& lock) {
  while (next_ < end_) {
    const int64_t item = next_++;
    ++busy_;
    lock.unlock();
    absl::Status status = (*work_)(member, item);
    lock.lock();
    --busy_;
    if (!status.ok() && item < end_) {
      end_ = item;
      status_ = std::move(status);
    }
  }
  if (busy_ == 0) idle_.notify_one();
}

}  // namespace sluice
