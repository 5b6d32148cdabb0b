#include "comm/nccl/communicator.h"

#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <thread>

#include "absl/functional/function_ref.h"
#include "comm/control/peer_watch.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr Seconds kShutdownDeadline{10};
constexpr std::chrono::microseconds kSpin{50};
constexpr std::chrono::microseconds kNap{100};

absl::Status Check(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string_view detail = ncclGetLastError(nullptr);
  return Failed("NCCL failed in ", call, ": ", ncclGetErrorString(result), detail.empty() ? "" : ": ",
                detail);
}

absl::StatusOr<ncclDataType_t> NcclTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return ncclFloat32;
    case DType::kF64:
      return ncclFloat64;
    case DType::kF16:
      return ncclFloat16;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kI64:
      return ncclInt64;
    case DType::kI32:
      return ncclInt32;
    case DType::kU8:
      return ncclUint8;
    default:
      return Failed("a collective cannot sum ", NameOf(dtype));
  }
}

// NCCL reads these once, and only from the environment.
void Configure(const Peers& peers) {
  // A connection that is made at its first use allocates in the middle of a step.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  // Registering buffers would make each capture a meeting of the ranks.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  // It would listen on a real interface even for one node. Without the "=", a name is a prefix.
  const std::string interface = peers.NetworkInterface();
  setenv("NCCL_SOCKET_IFNAME", (interface == "lo" ? interface : "=" + interface).c_str(), /*replace=*/0);

  if (!RanksMayShareGpus()) return;
  // NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
  setenv("NCCL_HOSTID", absl::StrCat("sluice-rank-", peers.rank()).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_P2P_DISABLE", "1", 1);
  setenv("NCCL_SHM_DISABLE", "1", 1);
}

// Gives the id that the rank `first` of this rank's group has made.
absl::StatusOr<ncclUniqueId> ShareUniqueId(Peers& peers, int first) {
  ncclUniqueId id{};
  if (peers.rank() == first) RETURN_IF_ERROR(Check(ncclGetUniqueId(&id), "ncclGetUniqueId"));
  ASSIGN_OR_RETURN(const auto ids, peers.AllGather(std::string(id.internal, sizeof id.internal)));
  ids[first].copy(id.internal, sizeof id.internal);
  return id;
}

// Has one NCCL communicator for each axis. They are non-blocking, since only then can a rank that waits for a
// dead peer give up; and as one stream carries all of their work, they cannot overtake each other.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Peers& peers, Device& device) : peers_(peers), device_(device) {}

  ~NcclCommunicator() override {
    bool sound = device_.AttachThread().ok() && peers_.status().ok() && Poll().ok();
    for (ncclComm_t comm : comms_) {
      if (comm == nullptr || !sound) continue;
      sound = Complete(ncclCommFinalize(comm), "ncclCommFinalize", kShutdownDeadline).ok();
    }
    if (!sound) {
      Abort();
      return;
    }
    for (ncclComm_t comm : comms_) {
      if (comm != nullptr) ncclCommDestroy(comm);
    }
  }

  absl::Status Connect(const Mesh& mesh) override {
    mesh_ = mesh;
    comms_.resize(mesh.axes().size());
    latest_.resize(comms_.size());
    return SetUp([&]() -> absl::Status {
      ASSIGN_OR_RETURN(scratch_, device_.Allocate(ScratchBytes(), MemoryKind::kDevice));
      ASSIGN_OR_RETURN(stream_, device_.CreateStream());
      ASSIGN_OR_RETURN(done_, device_.CreateEvent(/*timed=*/false));
      // Ranks that are threads of one process all wait here, so none reads the environment while it changes.
      RETURN_IF_ERROR(peers_.AllGather("").status());
      static std::once_flag configured;
      std::call_once(configured, Configure, peers_);
      for (size_t axis = 0; axis < comms_.size(); ++axis) {
        if (mesh.size(axis) == 1) continue;
        RETURN_IF_ERROR(AddLatestCalls(axis));
        RETURN_IF_ERROR(Join(axis));
        RETURN_IF_ERROR(WarmUp(axis));
      }
      return absl::OkStatus();
    });
  }

  // NCCL connects two ranks at their first message in each direction, whatever its size. Connecting all
  // pairs would take buffers for each.
  absl::Status PrepareExchanges(size_t axis, std::span<const Message> messages) override {
    std::vector<Message> greetings;
    for (const Message& message : messages)
      greetings.push_back({message.peer, Scratch(message.sent ? 0 : 1 + message.peer), 1, message.sent});
    return SetUp([&] { return Finish(Exchange(*stream_, axis, greetings)); });
  }

  absl::Status AllReduce(Stream& stream, size_t axis, void* data, int64_t count, DType dtype) override {
    ASSIGN_OR_RETURN(const ncclDataType_t type, NcclTypeOf(dtype));
    return Issue(stream, axis, "an all-reduce", WholeGroup(axis), [&](Group& group) {
      if (count > 0) group.Note(ncclAllReduce(data, data, count, type, ncclSum, group.comm, group.stream));
    });
  }

  absl::Status AllGather(Stream& stream, size_t axis, std::span<const CutTensor> tensors) override {
    const auto even = [](Group& group, const CutTensor& tensor, int64_t bytes) {
      return ncclAllGather(tensor.input, tensor.output, bytes, ncclUint8, group.comm, group.stream);
    };
    const auto one = [self = Coordinate(axis)](Group& group, const CutTensor& tensor, int root, Range part) {
      void* place = static_cast<char*>(tensor.output) + part.begin;
      return ncclBroadcast(root == self ? tensor.input : place, place, part.size, ncclUint8, root, group.comm,
                           group.stream);
    };
    return IssueParts(stream, axis, "an all-gather", tensors, even, one);
  }

  absl::Status ReduceScatter(Stream& stream, size_t axis, std::span<const CutTensor> tensors,
                             DType dtype) override {
    ASSIGN_OR_RETURN(const ncclDataType_t type, NcclTypeOf(dtype));
    const auto even = [&](Group& group, const CutTensor& tensor, int64_t bytes) {
      return ncclReduceScatter(tensor.input, tensor.output, bytes / SizeOf(dtype), type, ncclSum, group.comm,
                               group.stream);
    };
    const auto one = [&](Group& group, const CutTensor& tensor, int root, Range part) {
      return ncclReduce(static_cast<const char*>(tensor.input) + part.begin,
                        root == Coordinate(axis) ? tensor.output : nullptr, part.size / SizeOf(dtype), type,
                        ncclSum, root, group.comm, group.stream);
    };
    return IssueParts(stream, axis, "a reduce-scatter", tensors, even, one);
  }

  absl::Status Exchange(Stream& stream, size_t axis, std::span<const Message> messages) override {
    return Issue(stream, axis, "an exchange", messages, [&](Group& group) {
      for (const auto& [peer, data, bytes, sent] : messages) {
        if (bytes == 0) continue;
        group.Note(sent ? ncclSend(data, bytes, ncclUint8, peer, group.comm, group.stream)
                        : ncclRecv(data, bytes, ncclUint8, peer, group.comm, group.stream));
      }
    });
  }

  absl::Status Poll() override {
    RETURN_IF_ERROR(Idle("a collective").status());
    return CheckDepartures();
  }

  // One communicator's abort may wait for the stream, and so for another's kernel. In a group, all are told
  // to stop before any is waited for.
  void Abort() override {
    if (std::exchange(aborted_, true)) return;
    device_.AttachThread().IgnoreError();
    if (drop_replays_) drop_replays_();
    ncclGroupStart();
    for (ncclComm_t comm : comms_) {
      if (comm != nullptr) ncclCommAbort(comm);
    }
    ncclGroupEnd();
  }

  void SetReplayDropper(const std::function<void()>& drop) override { drop_replays_ = drop; }

 private:
  // Calls that NCCL launches together.
  struct Group {
    ncclComm_t comm = nullptr;
    cudaStream_t stream = nullptr;
    ncclResult_t result = ncclSuccess;

    void Note(ncclResult_t next) {
      if (result == ncclSuccess || result == ncclInProgress) result = next;
    }
  };

  // The newest call that needs certain ranks. NCCL would wait for ever for one that has left.
  struct LatestCall {
    std::vector<int64_t> ranks;
    std::unique_ptr<Event> end;
    PeerWatch watch;
  };

  static absl::Status Stopped() { return Failed("NCCL was stopped after a failure"); }
  int Coordinate(size_t axis) const { return mesh_.Coordinate(peers_.rank(), axis); }

  // Room for a warm-up's input and output: an element of any type for each rank, and one more.
  int64_t ScratchBytes() const { return 2 * (mesh_.ranks() + 1) * SizeOf(DType::kF64); }
  void* Scratch(int64_t offset) const { return static_cast<char*>(scratch_.get()) + offset; }

  // Among a call's partners, this rank itself stands for its whole group.
  std::array<Message, 1> WholeGroup(size_t axis) const { return {{{.peer = Coordinate(axis), .bytes = 1}}}; }

  absl::Status AddLatestCalls(size_t axis) {
    const std::vector<int64_t> group = mesh_.Group(peers_.rank(), axis);
    for (const int64_t rank : group) {
      ASSIGN_OR_RETURN(std::unique_ptr<Event> end, device_.CreateEvent(/*timed=*/false));
      latest_[axis].push_back(
          {rank == peers_.rank() ? group : std::vector{rank}, std::move(end), PeerWatch(peers_)});
    }
    return absl::OkStatus();
  }

  absl::Status CheckDepartures() {
    const std::lock_guard lock(mutex_);
    for (std::vector<LatestCall>& calls : latest_) {
      for (LatestCall& call : calls) {
        const auto departed =
            std::ranges::find_if(call.ranks, [&](int rank) { return peers_.HasLeft(rank); });
        if (departed == call.ranks.end()) continue;
        ASSIGN_OR_RETURN(const bool ended, call.end->Done());
        if (!ended) RETURN_IF_ERROR(call.watch.Check(*departed));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Issue(Stream& stream, size_t axis, std::string_view what, std::span<const Message> partners,
                     absl::FunctionRef<void(Group&)> calls) {
    std::unique_lock lock(mutex_);
    if (aborted_) return Stopped();
    Group group{comms_[axis], static_cast<cudaStream_t>(stream.native_handle()), ncclGroupStart()};
    calls(group);
    group.Note(ncclGroupEnd());
    lock.unlock();
    RETURN_IF_ERROR(Complete(group.result, what));
    lock.lock();
    for (const Message& partner : partners) {
      if (partner.bytes > 0) RETURN_IF_ERROR(stream.RecordForHost(*latest_[axis][partner.peer].end));
    }
    return absl::OkStatus();
  }

  // NCCL's own gather and scatter need equal parts. Other tensors take a call for each rank's part.
  absl::Status IssueParts(Stream& stream, size_t axis, std::string_view what,
                          std::span<const CutTensor> tensors,
                          absl::FunctionRef<ncclResult_t(Group&, const CutTensor&, int64_t)> even,
                          absl::FunctionRef<ncclResult_t(Group&, const CutTensor&, int, Range)> one) {
    const int parts = mesh_.size(axis);
    return Issue(stream, axis, what, WholeGroup(axis), [&](Group& group) {
      for (const CutTensor& tensor : tensors) {
        if (tensor.blocks * tensor.block_bytes == 0) continue;
        if (tensor.blocks % parts == 0) {
          group.Note(even(group, tensor, tensor.Part(parts, 0).size));
          continue;
        }
        for (int root = 0; root < std::min<int64_t>(parts, tensor.blocks); ++root)
          group.Note(one(group, tensor, root, tensor.Part(parts, root)));
      }
    });
  }

  // Whether the last call has finished on the host.
  absl::StatusOr<bool> Idle(std::string_view call) {
    const std::lock_guard lock(mutex_);
    if (aborted_) return Stopped();
    bool idle = true;
    for (ncclComm_t comm : comms_) {
      if (comm == nullptr) continue;
      ncclResult_t state = ncclSuccess;
      RETURN_IF_ERROR(Check(ncclCommGetAsyncError(comm, &state), call));
      RETURN_IF_ERROR(Check(state, call));
      idle = idle && state == ncclSuccess;
    }
    return idle;
  }

  // NCCL may wait for ever on a peer that it cannot reach, though our own link to that peer is sound.
  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> ready, std::string_view call,
                     Seconds longest = Seconds::max()) {
    const Seconds deadline = std::min(longest, Seconds(peers_.timeout_seconds()));
    for (RunningTime time;;) {
      ASSIGN_OR_RETURN(const bool finished, ready());
      if (finished) return absl::OkStatus();
      RETURN_IF_ERROR(peers_.status());
      const Seconds waited = time.Read();
      if (waited > deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat("rank ", peers_.rank(), ": NCCL did not finish ", call, " in ", deadline.count(),
                         " s (timeout); NCCL_DEBUG=INFO shows what it waits for"));
      }
      if (waited > kSpin) std::this_thread::sleep_for(kNap);
    }
  }

  // Until a call is complete its kernel may not be on the stream, so no event may be recorded behind it.
  absl::Status Complete(ncclResult_t result, std::string_view call, Seconds longest = Seconds::max()) {
    RETURN_IF_ERROR(Check(result, call));
    return Await([&] { return Idle(call); }, call, longest);
  }

  absl::Status SetUp(absl::FunctionRef<absl::Status()> work) {
    absl::Status status = device_.AttachThread();
    if (status.ok()) status = work();
    if (status.ok()) return status;
    // The others may be waiting for this rank inside NCCL; and whatever frees memory next would wait for a
    // collective that is stuck.
    peers_.Fail(status);
    const std::lock_guard lock(mutex_);
    Abort();
    return status;
  }

  absl::Status Join(size_t axis) {
    ASSIGN_OR_RETURN(const ncclUniqueId id, ShareUniqueId(peers_, mesh_.Neighbour(peers_.rank(), axis, 0)));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return Complete(ncclCommInitRankConfig(&comms_[axis], mesh_.size(axis), id, Coordinate(axis), &config),
                    "ncclCommInitRankConfig");
  }

  // Waits for the GPU to end what was just issued on `stream_`.
  absl::Status Finish(const absl::Status& issued) {
    RETURN_IF_ERROR(issued);
    RETURN_IF_ERROR(stream_->Record(*done_));
    const auto finished = [&]() -> absl::StatusOr<bool> {
      RETURN_IF_ERROR(Poll());
      return done_->Done();
    };
    return Await(finished, "a first collective");
  }

  // Loads the kernel for each call and type, and shows that the ranks reach each other.
  absl::Status WarmUp(size_t axis) {
    for (const DType dtype :
         {DType::kF32, DType::kF64, DType::kF16, DType::kBF16, DType::kI64, DType::kI32, DType::kU8}) {
      RETURN_IF_ERROR(Finish(AllReduce(*stream_, axis, Scratch(0), 1, dtype)));
      for (const int blocks : {1, mesh_.size(axis)}) {
        const CutTensor tensor{Scratch(0), Scratch(ScratchBytes() / 2), blocks, SizeOf(dtype)};
        RETURN_IF_ERROR(Finish(ReduceScatter(*stream_, axis, {&tensor, 1}, dtype)));
        if (dtype == DType::kU8) RETURN_IF_ERROR(Finish(AllGather(*stream_, axis, {&tensor, 1})));
      }
    }
    return absl::OkStatus();
  }

  Peers& peers_;
  Device& device_;
  Mesh mesh_;
  // For setting up.
  Memory scratch_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> done_;
  // Asking for the state also tidies up after the last call, so Poll must not overlap another call.
  std::mutex mutex_;
  std::vector<ncclComm_t> comms_;                // Null for an axis of one rank.
  std::vector<std::vector<LatestCall>> latest_;  // By axis and coordinate.
  bool aborted_ = false;
  std::function<void()> drop_replays_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(Peers& peers, Device& device) {
  return std::make_unique<NcclCommunicator>(peers, device);
}

}  // namespace sluice
