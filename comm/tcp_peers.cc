// Ranks that are processes. Each has a connection to rank 0, which passes every frame on to the others.
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <deque>
#include <thread>

#include "absl/strings/str_join.h"
#include "comm/broadcast_peers.h"
#include "comm/connection.h"
#include "comm/peers.h"
#include "core/status.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view kProtocol = "sluice 1\n";
constexpr size_t kMaxHelloBytes = 1024;
// Beyond the job's own ranks. A rank that is pushed out by a flood of strangers connects again.
constexpr size_t kMaxStrangers = 32;
constexpr auto kRetryInterval = std::chrono::milliseconds(10);
constexpr auto kGoodbyeTimeout = std::chrono::seconds(2);

// Returns early when a descriptor is ready, and false once the deadline has passed.
bool WaitFor(std::vector<pollfd> descriptors, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  if (left.count() <= 0) return false;
  poll(descriptors.data(), descriptors.size(), static_cast<int>(std::min<int64_t>(left.count(), 60'000)));
  return true;
}

std::string Hello(const RankEnvironment& environment) {
  return absl::StrCat(kProtocol, environment.size, "\n", environment.token);
}

std::string Within(const RankEnvironment& environment) {
  return absl::StrCat("within ", std::chrono::duration<double>(environment.join_timeout).count(),
                      " s (SLUICE_JOIN_TIMEOUT)");
}

class TcpPeers final : public BroadcastPeers {
 public:
  explicit TcpPeers(const RankEnvironment& environment)
      : BroadcastPeers(environment.rank, environment.size), environment_(environment), links_(size()) {}

  // Waits for the other ends to close, since closing first could discard what is still on its way to them.
  ~TcpPeers() override {
    {
      const std::lock_guard lock(mutex_);
      SendToOthers({Frame::Type::kGoodbye, rank()});
      leave_by_ = Clock::now() + kGoodbyeTimeout;
    }
    eventfd_write(wake_.get(), 1);
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Join() {
    if (!wake_.valid()) return Failed("cannot create an eventfd: ", std::strerror(errno));
    if (Hello(environment_).size() > kMaxHelloBytes) return Invalid("SLUICE_JOB_TOKEN is too long");
    const Clock::time_point deadline = Clock::now() + environment_.join_timeout;
    RETURN_IF_ERROR(rank() == 0 ? AwaitRanks(deadline) : CallRankZero(deadline));
    thread_ = std::thread([this] { Serve(); });
    return absl::OkStatus();
  }

 private:
  absl::Status AwaitRanks(Clock::time_point deadline) {
    ASSIGN_OR_RETURN(listener_, Listen(environment_.master_port, environment_.listen_fd));
    while (true) {
      Progress();
      RETURN_IF_ERROR(status());
      std::vector<int> missing;
      for (int other = 1; other < size(); ++other) {
        if (!links_[other].open()) missing.push_back(other);
      }
      if (missing.empty()) break;
      if (!WaitFor(Interests(), deadline)) {
        return FailJob(*this, Failed(missing.size() == 1 ? "rank " : "ranks ", absl::StrJoin(missing, ", "),
                                     " did not join ", Within(environment_)));
      }
    }
    SendToOthers({Frame::Type::kStart, 0});
    started_ = true;
    return absl::OkStatus();
  }

  absl::Status CallRankZero(Clock::time_point deadline) {
    Connection& link = links_[0];
    do {
      if (!link.open()) {
        link = Connection(Connect(environment_.master_port));
        link.Send({Frame::Type::kHello, rank(), Hello(environment_)});
      }
      if (const std::optional<Frame> answer = link.Receive(kMaxPayloadBytes)) {
        return answer->type == Frame::Type::kStart ? absl::OkStatus() : FailureIn(*answer);
      }
    } while (WaitFor({link.interest()}, std::min(deadline, Clock::now() + kRetryInterval)));
    const std::string_view cause = link.open() ? "not all ranks joined" : "rank 0 did not answer";
    return FailJob(*this,
                   Failed(cause, " at 127.0.0.1:", environment_.master_port, " ", Within(environment_)));
  }

  void Serve() {
    // Signals are for the user's threads.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);

    std::vector<pollfd> interests;
    Clock::time_point leave_by;
    do {
      eventfd_t wakes = 0;
      eventfd_read(wake_.get(), &wakes);
      const std::lock_guard lock(mutex_);
      Progress();
      leave_by = leave_by_;
      if (leave_by != Clock::time_point::max() && std::ranges::none_of(links_, &Connection::open)) return;
      interests = Interests();
    } while (WaitFor(interests, leave_by));
  }

  void Broadcast(const Frame& frame) override {
    const std::lock_guard lock(mutex_);
    SendToOthers(frame);
    Deliver(frame);
    eventfd_write(wake_.get(), 1);
  }

  void SendToOthers(const Frame& frame) {
    for (int other = 0; other < size(); ++other) {
      if (other != frame.rank) links_[other].Send(frame);
    }
  }

  std::vector<pollfd> Interests() const {
    std::vector<pollfd> interests = {{listener_.get(), POLLIN}, {wake_.get(), POLLIN}};
    for (const Connection& link : links_) interests.push_back(link.interest());
    for (const Connection& stranger : strangers_) interests.push_back(stranger.interest());
    return interests;
  }

  // Does all that can be done without waiting.
  void Progress() {
    if (Descriptor caller = listener_.valid() ? Accept(listener_) : Descriptor(); caller.valid()) {
      if (strangers_.size() >= kMaxStrangers + links_.size()) strangers_.pop_front();
      strangers_.emplace_back(std::move(caller));
    }
    for (Connection& stranger : strangers_) {
      if (const std::optional<Frame> hello = stranger.Receive(kMaxHelloBytes)) {
        Admit(*hello, std::exchange(stranger, {}));
      }
    }
    std::erase_if(strangers_, [](const Connection& stranger) { return !stranger.open(); });
    for (int other = 0; other < size(); ++other) {
      if (links_[other].open()) ReadLink(other);
    }
  }

  // Whoever is not let in is hung up on.
  void Admit(const Frame& hello, Connection caller) {
    if (hello.type != Frame::Type::kHello || !hello.payload.starts_with(kProtocol)) return;
    const auto refuse = [&](std::string_view reason) {
      caller.Send(FailureFrame(0, Invalid("MASTER_PORT ", environment_.master_port, " ", reason)));
    };
    if (hello.payload != Hello(environment_) || hello.rank < 1 || hello.rank >= size()) {
      refuse("belongs to another job: its WORLD_SIZE or SLUICE_JOB_TOKEN differs");
    } else if (started_) {
      // One of ours that is early for this process's next JoinPeers. It will call again.
    } else if (links_[hello.rank].open()) {
      refuse(absl::StrCat("already has a rank ", hello.rank));
    } else {
      links_[hello.rank] = std::move(caller);
    }
  }

  void ReadLink(int other) {
    Connection& link = links_[other];
    link.Flush();
    while (const std::optional<Frame> frame = link.Receive(kMaxPayloadBytes)) {
      const bool may_speak = rank() == 0 ? frame->rank == other : frame->rank >= 0 && frame->rank < size();
      if (!may_speak) {
        link = Connection();
        break;
      }
      if (rank() == 0) SendToOthers(*frame);
      Deliver(*frame);
      if (frame->type == Frame::Type::kGoodbye && frame->rank == other) {
        link = Connection();
        return;
      }
    }
    if (link.open() || !status().ok()) return;
    const Frame failure = FailureFrame(
        rank(), Failed("lost the connection to rank ", other, ": its process crashed, was killed or exited"));
    SendToOthers(failure);
    Deliver(failure);
  }

  const RankEnvironment environment_;
  const Descriptor wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::thread thread_;

  std::mutex mutex_;               // Guards the rest, once the thread runs.
  std::vector<Connection> links_;  // By rank. Only rank 0 has more than one open.
  Descriptor listener_;
  std::deque<Connection> strangers_;  // Have yet to say hello.
  bool started_ = false;
  Clock::time_point leave_by_ = Clock::time_point::max();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const RankEnvironment& environment) {
  if (environment.size == 1) return std::move(InProcessPeers(1)[0]);
  auto peers = std::make_unique<TcpPeers>(environment);
  RETURN_IF_ERROR(peers->Join());
  return peers;
}

}  // namespace sluice
