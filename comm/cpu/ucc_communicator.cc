// Sends and receives over UCC. Its own sums are not used: a collective that has an executor, as all those do,
// reports the status of stopping that executor in place of its own, and so passes off a wrong sum as done.
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "absl/strings/str_join.h"
#include "comm/control/descriptor.h"
#include "comm/control/peer_watch.h"
#include "comm/control/peers.h"
#include "comm/cpu/cpu_communicators.h"
#include "comm/cpu/ucc_library.h"
#include "core/base/status.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr auto kLongestSleep = std::chrono::milliseconds(1);
constexpr auto kCleanUpTimeout = std::chrono::seconds(2);
constexpr Seconds kConnectTimeout{60};
constexpr Seconds kVerdictTime{1};
constexpr auto kIdleProgressInterval = std::chrono::milliseconds(2);
constexpr int kUcxDescriptors = 16;
constexpr uint16_t kDataTag = 1;
constexpr uint16_t kTokenTag = 2;
constexpr std::string_view kTransfer = "send or receive";

// UCX takes processes for neighbours if they share these, as containers with networks of their own may.
std::string KernelAndIpcNamespace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat ipc{};
  stat("/proc/self/ns/ipc", &ipc);
  return absl::StrCat(boot, " ", ipc.st_ino);
}

// Shared memory cannot be refused for some pairs alone, so a job does without where it would join two nodes.
absl::StatusOr<Transports> ChooseTransports(Peers& peers) {
  if (!SpansHosts(peers)) return Transports::kSharedMemory;
  ASSIGN_OR_RETURN(const std::vector<std::string> all, peers.AllGather(KernelAndIpcNamespace()));
  std::map<std::string_view, int> nodes;
  for (int rank = 0; rank < peers.size(); ++rank) {
    const int node = peers.NodeOf(rank);
    if (nodes.try_emplace(all[rank], node).first->second != node) return Transports::kNetwork;
  }
  return Transports::kBoth;
}

// The ranks of one team.
struct Members {
  Peers* peers = nullptr;
  std::vector<int64_t> ranks;
};

// UCC's start-up exchange, which is done by the time that it returns. All groups along an axis make their
// teams at once, so each can pick its part out of one exchange among all ranks.
ucc_status_t GatherOverPeers(void* mine, void* all, size_t bytes, void* context, void** request) {
  *request = context;
  const auto& members = *static_cast<Members*>(context);
  const auto parts = members.peers->AllGather(std::string(static_cast<char*>(mine), bytes));
  if (!parts.ok()) return UCC_ERR_NO_MESSAGE;
  char* next = static_cast<char*>(all);
  for (const int64_t rank : members.ranks) {
    if ((*parts)[rank].size() != bytes) return UCC_ERR_INVALID_PARAM;
    next = std::ranges::copy((*parts)[rank], next).out;
  }
  return UCC_OK;
}

class UccCommunicator final : public HostCommunicator {
 public:
  UccCommunicator(const UccLibrary& ucc, Peers& peers)
      : HostCommunicator(peers), ucc_(ucc), spans_hosts_(SpansHosts(peers)) {}

  // UCC's clean-up waits for ever for a collective that was cut short, and for a dead peer to drain its
  // queue. So after a failure all is abandoned: never progressed again, it touches no buffer. A peer may also
  // die just now, so even a sound job waits for the clean-up only so long.
  ~UccCommunicator() override {
    idle_progress_ = {};
    if (!open_ || !peers().status().ok()) return;
    std::packaged_task<void()> clean_up([ucc = ucc_, library = library_, context = context_, teams = teams_] {
      for (ucc_team_h team : teams) {
        while (team != nullptr && ucc.ucc_team_destroy(team) == UCC_INPROGRESS) {
        }
      }
      ucc.ucc_context_destroy(context);
      ucc.ucc_finalize(library);
    });
    const std::future<void> finished = clean_up.get_future();
    std::thread cleaner(std::move(clean_up));
    if (finished.wait_for(kCleanUpTimeout) == std::future_status::ready) {
      cleaner.join();
    } else {
      cleaner.detach();
    }
  }

 private:
  // A message on its way. UCC sends at once, and a rank that is busy with another collective would have to
  // store all that arrives; so a long message waits for a token from its receiver.
  struct Flight {
    Message rest;
    bool needs_token = false;
    ucc_coll_req_h request = nullptr;
  };

  absl::Status Open(size_t most_messages) override {
    flights_.reserve(most_messages);
    awaited_.reserve(most_messages);
    RETURN_IF_ERROR(CreateContext());
    teams_.resize(mesh().axes().size());
    for (size_t axis = 0; axis < teams_.size(); ++axis) {
      groups_.push_back(mesh().Group(peers().rank(), axis));
      if (mesh().size(axis) > 1) RETURN_IF_ERROR(CreateTeam(axis));
    }
    for (size_t axis = 0; axis < teams_.size(); ++axis) RETURN_IF_ERROR(Greet(axis));
    open_ = true;
    if (spans_hosts_)
      idle_progress_ = std::jthread([this](const std::stop_token& stop) { ProgressWhileIdle(stop); });
    return absl::OkStatus();
  }

  // UCX calls a send done while its end may still wait for room in a socket. If this rank then computed, or
  // waited for the receiver in some other way, that end would never go.
  void ProgressWhileIdle(const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), "ucc progress");
    while (!stop.stop_requested() && peers().status().ok()) {
      std::this_thread::sleep_for(kIdleProgressInterval);
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (lock.owns_lock() && !cut_short_) ucc_.ucc_context_progress(context_);
    }
  }

  // The first message connects two ranks. If it cannot, UCC reports success all the same.
  absl::Status Greet(size_t axis) {
    std::vector<char> heard(mesh().size(axis));
    heard[Coordinate(axis)] = 1;
    std::vector<Message> messages;
    for (int peer = 0; peer < mesh().size(axis); ++peer) {
      if (peer == Coordinate(axis)) continue;
      messages.push_back({peer, &heard[peer], 1, false});
      messages.push_back({peer, &heard[Coordinate(axis)], 1, true});
    }
    RETURN_IF_ERROR(Transfer(axis, messages));
    return Check("reach the other ranks", std::ranges::count(heard, 0) == 0 ? UCC_OK : UCC_ERR_NO_RESOURCE);
  }

  absl::Status Check(std::string_view action, ucc_status_t result) const {
    if (result == UCC_OK) return absl::OkStatus();
    // A socket or a vanished segment may show a rank's death before Peers does, which can name the rank.
    for (RunningTime waited; waited.Read() < kVerdictTime;) {
      RETURN_IF_ERROR(peers().status());
      std::this_thread::sleep_for(kLongestSleep);
    }
    return Failed("rank ", peers().rank(), ": UCC could not ", action, ": ", ucc_.ucc_status_string(result),
                  " (UCX_LOG_LEVEL=warn and UCC_LOG_LEVEL=warn show more)");
  }

  // UCC never notices a dead peer, and only polls. Sleeping for a fraction of the time waited so far leaves
  // the core to compute, and adds no more than that fraction to the wait. A yield would instead give the
  // core away for a whole time slice.
  template <typename Test>
  absl::Status Await(std::string_view action, std::span<const int64_t> ranks, const Test& test) {
    PeerWatch watch(peers());
    RunningTime connecting;
    const Clock::time_point start = Clock::now();
    while (true) {
      ucc_.ucc_context_progress(context_);
      if (const ucc_status_t result = test(); result != UCC_INPROGRESS) return Check(action, result);
      const Clock::duration waited = Clock::now() - start;
      if (waited < kSpinTime) continue;
      for (const int64_t rank : ranks) RETURN_IF_ERROR(watch.Check(rank));
      if (!open_ && connecting.Read() > kConnectTimeout) return Unreachable(ranks);
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestSleep));
    }
  }

  absl::Status Unreachable(std::span<const int64_t> ranks) const {
    const std::set<int64_t> distinct(ranks.begin(), ranks.end());
    return Failed("rank ", peers().rank(), ": UCC could not reach rank ", absl::StrJoin(distinct, " or "),
                  " in ", kConnectTimeout.count(),
                  " s; hosts must reach each other on any port (or on UCX_TCP_PORT_RANGE), and "
                  "UCX_NET_DEVICES chooses the network");
  }

  absl::Status CreateContext() {
    ucc_lib_config_h library_config = nullptr;
    RETURN_IF_ERROR(Check("read its settings", ucc_.ucc_lib_config_read(nullptr, nullptr, &library_config)));
    const ucc_lib_params_t library_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                             .thread_mode = UCC_THREAD_SINGLE};
    const ucc_status_t started =
        ucc_.ucc_init_version(UCC_API_MAJOR, UCC_API_MINOR, &library_params, library_config, &library_);
    ucc_.ucc_lib_config_release(library_config);
    RETURN_IF_ERROR(Check("start", started));

    ucc_context_config_h config = nullptr;
    RETURN_IF_ERROR(Check("read its settings", ucc_.ucc_context_config_read(library_, nullptr, &config)));
    // Given a way to reach the other ranks, a context would wait for them all when destroyed.
    const ucc_context_params_t params = {};
    const ucc_status_t created = ucc_.ucc_context_create(library_, &params, config, &context_);
    ucc_.ucc_context_config_release(config);
    return Check(spans_hosts_ ? "set up the network" : "set up shared memory", created);
  }

  absl::Status CreateTeam(size_t axis) {
    const auto done = [](void* /*request*/) { return UCC_OK; };
    Members members{&peers(), groups_[axis]};
    ucc_team_params_t params = {};
    params.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB |
                  UCC_TEAM_PARAM_FIELD_ID;
    params.id = axis + 1;  // Saves the ranks from agreeing on one.
    params.ep = Coordinate(axis);
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob = {.allgather = GatherOverPeers,
                  .req_test = done,
                  .req_free = done,
                  .coll_info = &members,
                  .n_oob_eps = static_cast<uint32_t>(members.ranks.size()),
                  .oob_ep = static_cast<uint32_t>(params.ep)};
    ucc_team_h& team = teams_[axis];
    RETURN_IF_ERROR(Check("connect the ranks", ucc_.ucc_team_create_post(&context_, 1, &params, &team)));
    return Await("connect the ranks", groups_[axis], [&] { return ucc_.ucc_team_create_test(team); });
  }

  // UCC's sends and receives are broadcasts within a set of two ranks.
  absl::Status PostMessage(size_t axis, const Message& message, uint16_t tag, ucc_coll_req_h& request) {
    const int sender = message.sent ? Coordinate(axis) : message.peer;
    const int receiver = message.sent ? message.peer : Coordinate(axis);
    ucc_coll_args_t args = {};
    args.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
    args.coll_type = UCC_COLL_TYPE_BCAST;
    args.tag = tag;
    args.root = sender;
    args.active_set = {.start = args.root, .stride = receiver - sender, .size = 2};
    args.src.info = {.buffer = message.data,
                     .count = static_cast<ucc_count_t>(message.bytes),
                     .datatype = UCC_DT_UINT8,
                     .mem_type = UCC_MEMORY_TYPE_HOST};
    RETURN_IF_ERROR(peers().status());
    RETURN_IF_ERROR(Check(kTransfer, ucc_.ucc_collective_init(&args, &request, teams_[axis])));
    return Check(kTransfer, ucc_.ucc_collective_post(request));
  }

  // Posts the token or the next piece, if any is left.
  absl::Status Advance(size_t axis, Flight& flight) {
    Message& rest = flight.rest;
    if (std::exchange(flight.needs_token, false)) {
      return PostMessage(axis, {rest.peer, &tokens_[rest.sent ? 1 : 0], 1, !rest.sent}, kTokenTag,
                         flight.request);
    }
    if (rest.bytes == 0) return absl::OkStatus();
    const Message piece{rest.peer, rest.data, std::min(rest.bytes, kPieceBytes), rest.sent};
    rest.data = static_cast<std::byte*>(rest.data) + piece.bytes;
    rest.bytes -= piece.bytes;
    return PostMessage(axis, piece, kDataTag, flight.request);
  }

  absl::Status Transfer(size_t axis, std::span<const Message> messages) override {
    const std::lock_guard lock(mutex_);
    absl::Status status = Fly(axis, messages);
    cut_short_ = cut_short_ || !status.ok();
    return status;
  }

  // Each message goes at its own pace, since one peer may not come until another has been served.
  absl::Status Fly(size_t axis, std::span<const Message> messages) {
    flights_.clear();
    std::array<Message, 2> own{};  // A receive from this rank itself, and the send.
    for (const Message& message : messages) {
      if (message.peer == Coordinate(axis)) {
        own[message.sent ? 1 : 0] = message;
      } else {
        RETURN_IF_ERROR(Advance(axis, flights_.emplace_back(message, message.bytes > kPieceBytes)));
      }
    }
    if (own[0].bytes > 0) std::memcpy(own[0].data, own[1].data, own[0].bytes);
    const auto ended = [](const Flight& flight) {
      return ucc_collective_test(flight.request) != UCC_INPROGRESS;
    };
    while (!flights_.empty()) {
      awaited_.clear();
      for (const Flight& flight : flights_) awaited_.push_back(groups_[axis][flight.rest.peer]);
      RETURN_IF_ERROR(Await(kTransfer, awaited_,
                            [&] { return std::ranges::any_of(flights_, ended) ? UCC_OK : UCC_INPROGRESS; }));
      for (Flight& flight : flights_) {
        if (!ended(flight)) continue;
        RETURN_IF_ERROR(Check(kTransfer, ucc_collective_test(flight.request)));
        RETURN_IF_ERROR(
            Check(kTransfer, ucc_.ucc_collective_finalize(std::exchange(flight.request, nullptr))));
        RETURN_IF_ERROR(Advance(axis, flight));
      }
      std::erase_if(flights_, [](const Flight& flight) { return flight.request == nullptr; });
    }
    return absl::OkStatus();
  }

  const UccLibrary& ucc_;
  const bool spans_hosts_;
  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  std::vector<ucc_team_h> teams_;             // For each axis that has more than one rank.
  std::vector<std::vector<int64_t>> groups_;  // This rank's, by axis.
  bool open_ = false;
  std::vector<Flight> flights_;
  std::vector<int64_t> awaited_;  // The ranks at their other ends.
  std::array<char, 2> tokens_{};  // One to send, and one to receive into.

  std::mutex mutex_;  // Held while UCC is in use, once it is open.
  bool cut_short_ = false;
  std::jthread idle_progress_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> CreateUccCommunicator(Peers& peers) {
  ASSIGN_OR_RETURN(const Transports transports, ChooseTransports(peers));
  // UCX does not say when it lacks them. Over TCP, two ranks may both call each other.
  const int descriptors = kUcxDescriptors + (transports == Transports::kSharedMemory ? 0 : 2 * peers.size());
  if (const absl::Status room = RequireFreeDescriptors(descriptors); !room.ok())
    return FailJob(peers, Annotate(absl::StrCat("rank ", peers.rank(), " cannot start UCC"), room));
  const std::string interface = peers.NetworkInterface();
  const absl::StatusOr<UccLibrary>& ucc = LoadUcc(transports, interface);
  if (!ucc.ok()) return FailJob(peers, ucc.status());
  return std::make_unique<UccCommunicator>(*ucc, peers);
}

}  // namespace sluice
