#include <algorithm>
#include <chrono>
#include <cstddef>
#include <future>
#include <string>
#include <thread>

#include "comm/broadcast_peers.h"
#include "comm/cpu_communicators.h"
#include "comm/ucc_library.h"
#include "core/status.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

// A buffer is summed piece by piece. A piece stays in cache and fits UCC's pooled scratch memory; and as each
// has a wait of its own, a long transfer is not mistaken for a late peer.
constexpr int64_t kPieceBytes = 512 << 10;
constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr auto kLongestSleep = std::chrono::milliseconds(1);
constexpr auto kCleanUpTimeout = std::chrono::seconds(2);

absl::StatusOr<ucc_datatype_t> UccType(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return UCC_DT_FLOAT32;
    case DType::kF64:
      return UCC_DT_FLOAT64;
    case DType::kI64:
      return UCC_DT_INT64;
    case DType::kI32:
      return UCC_DT_INT32;
    case DType::kU8:
      return UCC_DT_UINT8;
    default:
      return Failed("all-reduce cannot sum ", NameOf(dtype));
  }
}

// UCC's start-up exchange, which is done by the time that it returns.
ucc_status_t GatherOverPeers(void* mine, void* all, size_t bytes, void* peers, void** request) {
  *request = peers;
  const auto parts = static_cast<Peers*>(peers)->AllGather(std::string(static_cast<char*>(mine), bytes));
  if (!parts.ok()) return UCC_ERR_NO_MESSAGE;
  char* next = static_cast<char*>(all);
  for (const std::string& part : *parts) {
    if (part.size() != bytes) return UCC_ERR_INVALID_PARAM;
    next = std::ranges::copy(part, next).out;
  }
  return UCC_OK;
}

class UccCommunicator final : public Communicator {
 public:
  UccCommunicator(const UccLibrary& ucc, Peers& peers) : ucc_(ucc), peers_(peers) {}

  // UCC's clean-up waits for ever for a collective that was cut short, and for a dead peer to drain its
  // queue. So after a failure all is abandoned: never progressed again, it touches no buffer. A peer may also
  // die just now, so even a sound job waits for the clean-up only so long.
  ~UccCommunicator() override {
    if (!idle_ || !peers_.status().ok()) return;
    std::packaged_task<void()> clean_up([ucc = ucc_, library = library_, context = context_, team = team_] {
      while (ucc.ucc_team_destroy(team) == UCC_INPROGRESS) {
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

  absl::Status Start() {
    RETURN_IF_ERROR(CreateContext());
    RETURN_IF_ERROR(CreateTeam());
    idle_ = true;
    // The first sum connects the ranks. If it cannot, UCC reports success all the same.
    int32_t reached = 1;
    RETURN_IF_ERROR(Sum(&reached, 1, DType::kI32));
    return Check("reach the other ranks", reached == peers_.size() ? UCC_OK : UCC_ERR_NO_RESOURCE);
  }

  absl::Status AllReduce(Stream& /*stream*/, void* data, int64_t count, DType dtype) override {
    const absl::Status status = Sum(data, count, dtype);
    return status.ok() ? status : FailJob(peers_, status);
  }

  // Nothing outlasts the call that issued it.
  absl::Status Poll() override { return absl::OkStatus(); }
  void Abort() override {}

 private:
  absl::Status Check(std::string_view action, ucc_status_t result) const {
    if (result == UCC_OK) return absl::OkStatus();
    return Failed("rank ", peers_.rank(), ": UCC could not ", action, ": ", ucc_.ucc_status_string(result),
                  " (UCX_LOG_LEVEL=warn and UCC_LOG_LEVEL=warn show more)");
  }

  // UCC never notices a dead peer, and only polls. Sleeping for a fraction of the time waited so far leaves
  // the core to compute, and adds no more than that fraction to the wait. A yield would instead give the
  // core away for a whole time slice.
  template <typename Test>
  absl::Status Await(std::string_view action, const Test& test) {
    PeerWatch watch(peers_);
    const Clock::time_point start = Clock::now();
    while (true) {
      ucc_.ucc_context_progress(context_);
      if (const ucc_status_t result = test(); result != UCC_INPROGRESS) return Check(action, result);
      const Clock::duration waited = Clock::now() - start;
      if (waited < kSpinTime) continue;
      RETURN_IF_ERROR(watch.Check());
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestSleep));
    }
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
    return Check("set up shared memory", created);
  }

  absl::Status CreateTeam() {
    const auto done = [](void* /*request*/) { return UCC_OK; };
    ucc_team_params_t params = {};
    params.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB;
    params.ep = peers_.rank();
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob = {.allgather = GatherOverPeers,
                  .req_test = done,
                  .req_free = done,
                  .coll_info = &peers_,
                  .n_oob_eps = static_cast<uint32_t>(peers_.size()),
                  .oob_ep = static_cast<uint32_t>(peers_.rank())};
    RETURN_IF_ERROR(Check("connect the ranks", ucc_.ucc_team_create_post(&context_, 1, &params, &team_)));
    return Await("connect the ranks", [&] { return ucc_.ucc_team_create_test(team_); });
  }

  absl::Status Sum(void* data, int64_t count, DType dtype) {
    ASSIGN_OR_RETURN(const ucc_datatype_t type, UccType(dtype));
    const int64_t piece = kPieceBytes / SizeOf(dtype);
    for (int64_t first = 0; first < count; first += piece) {
      RETURN_IF_ERROR(peers_.status());
      RETURN_IF_ERROR(SumPiece({.buffer = static_cast<std::byte*>(data) + first * SizeOf(dtype),
                                .count = static_cast<ucc_count_t>(std::min(piece, count - first)),
                                .datatype = type,
                                .mem_type = UCC_MEMORY_TYPE_HOST}));
    }
    return absl::OkStatus();
  }

  absl::Status SumPiece(const ucc_coll_buffer_info_t& buffer) {
    ucc_coll_args_t args = {};
    args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
    args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
    args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
    args.op = UCC_OP_SUM;
    args.src.info = buffer;
    args.dst.info = buffer;
    ucc_coll_req_h request = nullptr;
    RETURN_IF_ERROR(Check("all-reduce", ucc_.ucc_collective_init(&args, &request, team_)));
    idle_ = false;
    RETURN_IF_ERROR(Check("all-reduce", ucc_.ucc_collective_post(request)));
    RETURN_IF_ERROR(Await("all-reduce", [&] { return ucc_collective_test(request); }));
    idle_ = true;
    return Check("all-reduce", ucc_.ucc_collective_finalize(request));
  }

  const UccLibrary& ucc_;
  Peers& peers_;
  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
  bool idle_ = false;  // Started, and not inside a collective.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> CreateUccCommunicator(Peers& peers) {
  const absl::StatusOr<UccLibrary>& ucc = LoadUcc();
  if (!ucc.ok()) return FailJob(peers, ucc.status());
  auto communicator = std::make_unique<UccCommunicator>(*ucc, peers);
  if (const absl::Status status = communicator->Start(); !status.ok()) return FailJob(peers, status);
  return communicator;
}

}  // namespace sluice
