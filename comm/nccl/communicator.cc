#include "comm/nccl/communicator.h"

#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "core/status.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

// NCCL may wait for ever on a peer that it cannot reach, though our own link to that peer is sound.
constexpr std::chrono::seconds kCallDeadline{300};
constexpr std::chrono::seconds kShutdownDeadline{10};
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
    case DType::kI64:
      return ncclInt64;
    case DType::kI32:
      return ncclInt32;
    case DType::kU8:
      return ncclUint8;
    default:
      return Failed("an all-reduce cannot sum ", NameOf(dtype));
  }
}

// NCCL reads these once, and only from the environment.
void Configure(int rank) {
  // A connection that is made at its first use allocates in the middle of a step.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);

  if (!RanksMayShareGpus()) return;
  // NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
  setenv("NCCL_HOSTID", absl::StrCat("sluice-rank-", rank).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_P2P_DISABLE", "1", 1);
  setenv("NCCL_SHM_DISABLE", "1", 1);
}

absl::StatusOr<ncclUniqueId> ShareUniqueId(Peers& peers) {
  // Ranks that are threads of one process all wait here, so none reads the environment while it changes.
  RETURN_IF_ERROR(peers.AllGather("").status());
  static std::once_flag configured;
  std::call_once(configured, Configure, peers.rank());

  ncclUniqueId id{};
  if (peers.rank() == 0) RETURN_IF_ERROR(Check(ncclGetUniqueId(&id), "ncclGetUniqueId"));
  ASSIGN_OR_RETURN(const auto ids, peers.AllGather(std::string(id.internal, sizeof id.internal)));
  ids[0].copy(id.internal, sizeof id.internal);
  return id;
}

// Non-blocking, since only then can a rank that waits for a dead peer give up.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Peers& peers, Device& device) : peers_(peers), device_(device) {}

  ~NcclCommunicator() override {
    if (comm_ == nullptr) return;
    if (device_.AttachThread().ok() && peers_.status().ok() && Poll().ok() &&
        Complete(ncclCommFinalize(comm_), "ncclCommFinalize", kShutdownDeadline).ok()) {
      ncclCommDestroy(comm_);
    } else {
      Abort();
    }
  }

  absl::Status Connect() {
    RETURN_IF_ERROR(device_.AttachThread());
    ASSIGN_OR_RETURN(const Memory scratch, device_.Allocate(kBufferAlignment, MemoryKind::kDevice));
    ASSIGN_OR_RETURN(const auto stream, device_.CreateStream());
    ASSIGN_OR_RETURN(const auto done, device_.CreateEvent(/*timed=*/false));
    ASSIGN_OR_RETURN(const ncclUniqueId id, ShareUniqueId(peers_));

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    absl::Status status = Complete(ncclCommInitRankConfig(&comm_, peers_.size(), id, peers_.rank(), &config),
                                   "ncclCommInitRankConfig");
    if (status.ok()) status = WarmUp(*stream, *done, scratch.get());
    // Freeing the scratch memory would wait for a collective that is stuck.
    if (!status.ok()) Abort();
    return status;
  }

  absl::Status AllReduce(Stream& stream, void* data, int64_t count, DType dtype) override {
    ASSIGN_OR_RETURN(const ncclDataType_t type, NcclTypeOf(dtype));
    if (count == 0) return absl::OkStatus();
    std::unique_lock lock(mutex_);
    if (comm_ == nullptr) return Stopped();
    const ncclResult_t result = ncclAllReduce(data, data, count, type, ncclSum, comm_,
                                              static_cast<cudaStream_t>(stream.native_handle()));
    lock.unlock();
    return Complete(result, "ncclAllReduce");
  }

  absl::Status Poll() override { return Idle("a collective").status(); }

  void Abort() override {
    if (comm_ == nullptr) return;
    device_.AttachThread().IgnoreError();
    ncclCommAbort(comm_);
    comm_ = nullptr;
  }

 private:
  static absl::Status Stopped() { return Failed("NCCL was stopped after a failure"); }

  // Whether the last call has finished on the host.
  absl::StatusOr<bool> Idle(std::string_view call) {
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return Stopped();
    ncclResult_t state = ncclSuccess;
    RETURN_IF_ERROR(Check(ncclCommGetAsyncError(comm_, &state), call));
    RETURN_IF_ERROR(Check(state, call));
    return state == ncclSuccess;
  }

  absl::Status Await(const std::function<absl::StatusOr<bool>()>& ready, std::string_view call,
                     std::chrono::seconds deadline) {
    const Clock::time_point start = Clock::now();
    while (true) {
      ASSIGN_OR_RETURN(const bool finished, ready());
      if (finished) return absl::OkStatus();
      RETURN_IF_ERROR(peers_.status());
      const Clock::duration waited = Clock::now() - start;
      if (waited > deadline) {
        return Failed("NCCL did not finish ", call, " in ", deadline.count(),
                      " s; NCCL_DEBUG=INFO shows what it waits for");
      }
      if (waited > kSpin) std::this_thread::sleep_for(kNap);
    }
  }

  // Until a call is complete its kernel may not be on the stream, so no event may be recorded behind it.
  absl::Status Complete(ncclResult_t result, std::string_view call,
                        std::chrono::seconds deadline = kCallDeadline) {
    RETURN_IF_ERROR(Check(result, call));
    return Await([&] { return Idle(call); }, call, deadline);
  }

  // Loads the kernel for each type, and shows that the ranks reach each other.
  absl::Status WarmUp(Stream& stream, Event& done, void* scratch) {
    for (const DType dtype : {DType::kF32, DType::kF64, DType::kI64, DType::kI32, DType::kU8}) {
      RETURN_IF_ERROR(AllReduce(stream, scratch, kBufferAlignment / SizeOf(dtype), dtype));
      RETURN_IF_ERROR(stream.Record(done));
      const auto finished = [&]() -> absl::StatusOr<bool> {
        RETURN_IF_ERROR(Poll());
        return done.Done();
      };
      RETURN_IF_ERROR(Await(finished, "its first all-reduce", kCallDeadline));
    }
    return absl::OkStatus();
  }

  Peers& peers_;
  Device& device_;
  // Asking for the state also tidies up after the last call, so Poll must not overlap another call.
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(Peers& peers, Device& device) {
  auto communicator = std::make_unique<NcclCommunicator>(peers, device);
  if (absl::Status status = communicator->Connect(); !status.ok()) {
    // The others may be waiting for this rank inside NCCL.
    peers.Fail(status);
    return status;
  }
  return communicator;
}

}  // namespace sluice
