// Ranks that are processes. Each has a connection to rank 0, which passes every frame on to the others.
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <map>
#include <thread>

#include "absl/strings/str_join.h"
#include "comm/control/broadcast_peers.h"
#include "comm/control/peers.h"
#include "comm/control/rendezvous.h"
#include "core/base/status.h"

namespace sluice {
namespace {

using Clock = Deadline::clock;

constexpr int kPingsInTimeout = 8;
// How often the thread looks at the time, at least and at most.
constexpr Seconds kLongestTick{1};
constexpr Seconds kShortestTick{0.001};
constexpr auto kGoodbyeTimeout = std::chrono::seconds(2);

Deadline After(Seconds time) { return Clock::now() + std::chrono::ceil<Clock::duration>(time); }

class TcpPeers final : public BroadcastPeers {
 public:
  explicit TcpPeers(const RankEnvironment& environment)
      : BroadcastPeers(environment.rank, environment.size), environment_(environment), links_(size()) {
    links_[rank()].hello = HelloOf(environment);
  }

  // Waits for the other ends to close, since closing first could discard what is still on its way to them.
  ~TcpPeers() override {
    {
      const std::lock_guard lock(mutex_);
      SendToAll({Frame::Type::kGoodbye, rank()});
    }
    eventfd_write(wake_.get(), 1);
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Join() {
    if (!wake_.valid()) return Failed("cannot create an eventfd: ", std::strerror(errno));
    std::string own_address = "127.0.0.1";
    if (rank() == 0) {
      ASSIGN_OR_RETURN(reception_, Reception::Open(environment_));
    } else {
      ASSIGN_OR_RETURN(links_[0].connection, CallRankZero(environment_));
      own_address = LocalAddress(links_[0].connection.socket());
    }
    // Rank 0 gives up first, as it knows who is missing.
    const Deadline deadline = After(environment_.join_timeout + (rank() == 0 ? Seconds(0) : kLongestTick));
    for (Progress(); !started(); Progress()) {
      RETURN_IF_ERROR(status());
      if (Clock::now() >= deadline) return FailJob(*this, NotAllJoined());
      WaitFor(Interests(), deadline);
    }
    // A rank on rank 0's host may have come by loopback, which tells it nothing.
    absl::StatusOr<std::string> interface =
        InterfaceOf(IsLoopback(own_address) ? roster_.first_address : own_address);
    if (!interface.ok()) return FailJob(*this, interface.status());
    interface_ = *std::move(interface);
    thread_ = std::thread([this] { Serve(); });
    return absl::OkStatus();
  }

  int NodeOf(int rank) const override { return roster_.nodes[rank]; }
  std::string NetworkInterface() const override { return interface_; }
  int RanksSharingCores() const override { return roster_.ranks_sharing_cores; }

  void SetTimeout(double seconds) override {
    const std::lock_guard lock(mutex_);
    BroadcastPeers::SetTimeout(seconds);
    // The last ping may be longer ago than the new timeout allows.
    next_ping_ = Seconds(0);
    for (Link& link : links_) link.heard.reset();
    eventfd_write(wake_.get(), 1);
  }

 private:
  struct Link {
    Connection connection;
    Hello hello;                   // Other ranks than 0 know only their own, and rank 0's host.
    std::optional<Seconds> heard;  // On `running_time_`.

    bool open() const { return connection.open(); }
  };

  struct Gathering {
    int arrived = 0;
    Messages held;
  };

  bool started() const { return !roster_.nodes.empty(); }
  int OpenLinks() const { return static_cast<int>(std::ranges::count_if(links_, &Link::open)); }
  std::string Describe(int rank) const {
    return absl::StrCat("rank ", rank, " on ", links_[rank].hello.host);
  }

  absl::Status NotAllJoined() const {
    if (rank() != 0) return Failed("rank 0 did not start the job ", WithinJoinTimeout(environment_));
    std::vector<int> missing;
    for (int other = 1; other < size(); ++other) {
      if (!links_[other].open()) missing.push_back(other);
    }
    return Failed(missing.size() == 1 ? "rank " : "ranks ", absl::StrJoin(missing, ", "), " did not join ",
                  WithinJoinTimeout(environment_));
  }

  void Serve() {
    // Signals are for the user's threads.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "control");

    for (Deadline leave_by = Deadline::max(); Clock::now() < leave_by;) {
      eventfd_t wakes = 0;
      eventfd_read(wake_.get(), &wakes);
      std::unique_lock lock(mutex_);
      Progress();
      const Seconds tick = KeepHeartbeat();
      if (HasLeft(rank())) {
        if (OpenLinks() == 0) return;
        // Ranks that go on without rank 0 still hear of each other through it.
        const bool needed = OpenLinks() > 1 && status().ok();
        if (!needed) leave_by = std::min(leave_by, After(kGoodbyeTimeout));
      }
      std::vector<pollfd> interests = Interests();
      lock.unlock();
      WaitFor(std::move(interests), std::min(leave_by, After(tick)));
    }
  }

  // Each end asks at the pace of its own timeout, since the other's may differ. Returns when to call again.
  Seconds KeepHeartbeat() {
    const Seconds interval = timeout() / kPingsInTimeout;
    Seconds tick = std::clamp(interval, kShortestTick, kLongestTick);
    const Seconds now = running_time_.Read(2 * tick);
    const bool ping = now >= next_ping_;
    if (ping) next_ping_ = now + interval;
    for (int other = 0; other < size(); ++other) {
      Link& link = links_[other];
      if (!link.open()) continue;
      if (ping) link.connection.Send({Frame::Type::kPing, rank()});
      if (link.connection.TakeSignOfLife() || !link.heard) link.heard = now;
      const Seconds left = *link.heard + timeout() - now;
      tick = std::min(tick, left);
      if (left > Seconds(0)) continue;
      // A frozen rank that is continued will find the reason waiting.
      Report(absl::DeadlineExceededError(
          absl::StrCat(Describe(rank()), " has not heard from ", Describe(other), " for ", timeout().count(),
                       " s: that process is frozen, or the network between them is down")));
      link.connection = Connection();
    }
    return tick;
  }

  void Broadcast(const Frame& frame) override {
    const std::lock_guard lock(mutex_);
    SendToAll(frame);
    eventfd_write(wake_.get(), 1);
  }

  // Fail, for those who hold the lock.
  void Report(const absl::Status& failure) {
    if (status().ok()) SendToAll(FailureFrame(rank(), failure));
  }

  void SendToAll(const Frame& frame) {
    SendToOthers(frame);
    Deliver(frame);
  }

  void SendToOthers(const Frame& frame) {
    if (rank() == 0 && frame.type == Frame::Type::kMessage && !frame.payload.empty()) return PassOn(frame);
    SendAtOnce(frame);
  }

  void SendAtOnce(const Frame& frame) {
    for (int other = 0; other < size(); ++other) {
      if (other != frame.rank) links_[other].connection.Send(frame);
    }
  }

  // The first messages of an AllGather go on at once, and call the other ranks to it. The rest go together
  // once all are there, so that the frames grow with the ranks and not with their square.
  void PassOn(const Frame& message) {
    constexpr int kPromptMessages = 8;
    const char channel = message.payload[0];
    Gathering& gathering = gatherings_[channel];
    if (++gathering.arrived <= kPromptMessages || message.payload.size() > MostHeldBytes(size()))
      SendAtOnce(message);
    else
      gathering.held[message.rank] = message.payload.substr(1);
    if (gathering.arrived < size()) return;
    if (!gathering.held.empty()) SendAtOnce({Frame::Type::kMessages, 0, channel + Encode(gathering.held)});
    gathering = {};
  }

  std::vector<pollfd> Interests() const {
    std::vector<pollfd> interests = {{wake_.get(), POLLIN}};
    for (const Link& link : links_) {
      if (link.open()) interests.push_back(link.connection.interest());
    }
    if (reception_) reception_->AddInterests(interests);
    return interests;
  }

  // Does all that can be done without waiting.
  void Progress() {
    if (reception_) {
      for (Reception::Guest& guest : reception_->Progress()) Admit(guest);
      if (!started() && OpenLinks() == size() - 1 && status().ok()) Start();
    }
    for (int other = 0; other < size(); ++other) {
      if (links_[other].open()) ReadLink(other);
    }
    if (rank() != 0 && HasLeft(0) && (!status().ok() || AllOthersHaveLeft())) links_[0].connection = {};
  }

  bool AllOthersHaveLeft() const {
    for (int other = 0; other < size(); ++other) {
      if (other != rank() && !HasLeft(other)) return false;
    }
    return true;
  }

  // Why a caller with the right token cannot join.
  absl::Status Objection(const Hello& hello) const {
    const std::string caller = absl::StrCat("rank ", hello.rank, " on ", hello.host);
    if (hello.attempt < environment_.attempt) {
      return Failed(caller, " is left over from attempt ", hello.attempt, " of a job that is now in attempt ",
                    environment_.attempt);
    }
    if (hello.size != size()) {
      return Invalid(caller, " has a WORLD_SIZE of ", hello.size, ", but ", Describe(0), " has ", size(),
                     "; all nodes of a job need the same --nnodes and --nproc-per-node");
    }
    if (!started() && links_[hello.rank].open()) {
      return Invalid(caller, " cannot join, since the job already has a ", Describe(hello.rank),
                     "; each node needs a --node-rank of its own");
    }
    return absl::OkStatus();
  }

  // Whoever is hung up on without a welcome calls again.
  void Admit(Reception::Guest& guest) {
    const Hello& hello = guest.hello;
    if (hello.rank == 0) return;
    if (hello.attempt > environment_.attempt) {
      // It will never join this attempt. Failing lets this node's launcher catch up.
      if (!started()) Report(Failed("rank ", hello.rank, " on ", hello.host, " has been restarted"));
      return;
    }
    // A name may have several addresses, which all lead here.
    if (hello.rank < size() && links_[hello.rank].hello.nonce == hello.nonce) return;
    const absl::Status objection = Objection(hello);
    // It may also be early for this process's next JoinPeers.
    if (objection.ok() && started()) return;
    reception_->Welcome(guest);
    if (objection.ok()) {
      links_[hello.rank] = {std::move(guest.connection), hello};
      return;
    }
    guest.connection.Send(FailureFrame(0, objection));
    // The token shows that it was meant for this job, which would wait for it in vain.
    if (!started() && absl::IsInvalidArgument(objection) && !environment_.token.empty()) Report(objection);
  }

  void Start() {
    roster_.first_host = links_[0].hello.host;
    std::map<std::string, int> numbers;
    std::map<int, std::vector<const CoreSet*>> cores_by_node;
    for (const Link& link : links_) {
      const std::string node = environment_.spans_hosts() ? link.hello.node : "";
      roster_.nodes.push_back(numbers.try_emplace(node, numbers.size()).first->second);
      cores_by_node[roster_.nodes.back()].push_back(&link.hello.cores);
      if (link.open() && (roster_.first_address.empty() || IsLoopback(roster_.first_address)))
        roster_.first_address = LocalAddress(link.connection.socket());
    }
    reception_->ListenOnlyAt(roster_.first_address);
    // This rank's own count comes last, and stays.
    for (int other = size() - 1; other >= 0; --other) {
      const auto overlaps = [&](const CoreSet* cores) { return (*cores & links_[other].hello.cores).any(); };
      roster_.ranks_sharing_cores =
          static_cast<int>(std::ranges::count_if(cores_by_node[NodeOf(other)], overlaps));
      links_[other].connection.Send({Frame::Type::kStart, 0, Encode(roster_)});
    }
  }

  void ReadLink(int other) {
    Connection& connection = links_[other].connection;
    connection.Flush();
    while (const std::optional<Frame> frame = connection.Receive(kMaxPayloadBytes)) {
      const bool may_speak = rank() == 0 ? frame->rank == other : frame->rank < size();
      if (!may_speak || !Handle(*frame, connection) || (rank() == 0 && HasLeft(other))) connection = {};
    }
    const bool expected = rank() == 0 ? HasLeft(other) : HasLeft(rank()) || AllOthersHaveLeft();
    if (connection.open() || expected) return;
    Report(
        WithCause({Cause::Kind::kLostRank, other},
                  Failed("lost the connection to rank ", other, ": its process crashed, was killed or exited",
                         environment_.spans_hosts() && started() ? " on " + links_[other].hello.host : "")));
  }

  // False for a frame that has no place here.
  bool Handle(const Frame& frame, Connection& connection) {
    switch (frame.type) {
      case Frame::Type::kStart: {
        std::optional<Roster> roster = ParseRoster(frame.payload, size());
        if (rank() == 0 || started() || !roster) return false;
        roster_ = *std::move(roster);
        links_[0].hello.host = roster_.first_host;
        return true;
      }
      case Frame::Type::kMessages: {
        if (rank() == 0 || frame.payload.empty()) return false;
        std::optional<Messages> messages = ParseMessages(std::string_view(frame.payload).substr(1), size());
        if (!messages) return false;
        Deliver(static_cast<Channel>(frame.payload[0]), *std::move(messages));
        return true;
      }
      case Frame::Type::kPing:
        connection.Send({Frame::Type::kPong, rank()});
        return true;
      case Frame::Type::kPong:
        return true;
      case Frame::Type::kMessage:
      case Frame::Type::kFailure:
      case Frame::Type::kGoodbye:
        if (rank() == 0) SendToOthers(frame);
        Deliver(frame);
        return true;
      default:
        return false;
    }
  }

  const RankEnvironment environment_;
  const Descriptor wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Roster roster_;  // Once all have joined.
  std::string interface_;
  std::thread thread_;

  std::mutex mutex_;                      // Guards the rest, once the thread runs.
  std::vector<Link> links_;               // By rank. Only rank 0 has more than one open.
  std::map<char, Gathering> gatherings_;  // On rank 0, by channel.
  std::optional<Reception> reception_;
  RunningTime running_time_;
  Seconds next_ping_{0};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const RankEnvironment& environment) {
  if (environment.size == 1) return std::move(InProcessPeers(1)[0]);
  if (environment.spans_hosts() && environment.token.empty())
    return Invalid("a job on several hosts needs a token: set SLUICE_JOB_TOKEN to the same secret on each");
  auto peers = std::make_unique<TcpPeers>(environment);
  RETURN_IF_ERROR(peers->Join());
  return peers;
}

}  // namespace sluice
