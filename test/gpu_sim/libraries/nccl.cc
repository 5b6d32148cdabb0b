// NCCL's collectives between the GPUs of one process, through non-blocking communicators.
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <thread>

#include "core/base/half.h"
#include "test/gpu_sim/libraries/runtime.h"

namespace sluice::gpu_sim {
namespace {

enum class Kind : uint8_t { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kReduce, kMessage };
constexpr const char* kKindNames[] = {"all-reduce", "all-gather", "reduce-scatter",
                                      "broadcast",  "reduce",     "message"};

// One rank's part in a collective or a message.
struct Share {
  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  int root = 0;
  Timeline* timeline = nullptr;
  int64_t tick = 0;
  bool captured = false;  // On all ranks, or on none.

  std::string Describe() const {
    return absl::StrCat(kKindNames[static_cast<size_t>(kind)], " of ", count, " of type ", type,
                        " with root ", root, captured ? " in a graph" : "");
  }
};

struct Collective {
  int size = 0;
  std::map<int, Share> shares;  // By rank. A message is a broadcast from 0 to 1.
  bool done = false;
};

// A sender and a receiver, or kEveryone.
using Channel = std::pair<int, int>;
constexpr Channel kEveryone{-1, -1};

struct Clique {
  int size = 0;
  std::set<int> gpus;  // Of the ranks that have joined.
  std::map<Channel, std::deque<Collective>> collectives;
  bool mismatched = false;
  bool abandoned = false;  // By any rank.
};

// A call in a group that has not been launched.
struct Request {
  Share share;
  Channel channel;
  int seat;  // Its key among the shares.
};

// Guarded by the machine's lock.
std::map<int64_t, std::shared_ptr<Clique>> forming;
int64_t last_id = 0;

thread_local int group_depth = 0;
thread_local ncclComm_t group_comm = nullptr;
thread_local std::vector<Request> group_requests;

template <typename T>
void Add(std::vector<char>& sums, const void* terms) {
  auto* sum = reinterpret_cast<T*>(sums.data());
  for (size_t i = 0; i < sums.size() / sizeof(T); ++i) sum[i] += static_cast<const T*>(terms)[i];
}

// Each partial sum is rounded, as on its way round a ring.
template <typename T>
void AddNarrow(std::vector<char>& sums, const void* terms) {
  auto* sum = reinterpret_cast<T*>(sums.data());
  for (size_t i = 0; i < sums.size() / sizeof(T); ++i)
    sum[i] = Narrow<T>(Widen(sum[i]) + Widen(static_cast<const T*>(terms)[i]));
}

struct ElementType {
  int64_t bytes;
  void (*add)(std::vector<char>&, const void*);
  std::array<char, std::size(kKindNames)> kernels{};  // Only their addresses count.
};
// Integers wrap.
const std::map<ncclDataType_t, ElementType> kTypes = {
    {ncclFloat32, {4, Add<float>}},         {ncclFloat64, {8, Add<double>}},
    {ncclBfloat16, {2, AddNarrow<BFloat>}}, {ncclFloat16, {2, AddNarrow<Half>}},
    {ncclInt64, {8, Add<uint64_t>}},        {ncclInt32, {4, Add<uint32_t>}},
    {ncclUint8, {1, Add<uint8_t>}}};

bool Sums(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kReduceScatter || kind == Kind::kReduce;
}

// What the share in this seat reads, and what it writes.
std::pair<Access, Access> AccessesOf(const Share& share, int seat, int size) {
  const int64_t bytes = static_cast<int64_t>(share.count) * kTypes.at(share.type).bytes;
  Access input{share.input, share.kind == Kind::kReduceScatter ? bytes * size : bytes, false};
  Access output{share.output, share.kind == Kind::kAllGather ? bytes * size : bytes, true};
  const bool root = seat == share.root;
  if ((share.kind == Kind::kBroadcast || share.kind == Kind::kMessage) && !root) input.bytes = 0;
  if ((share.kind == Kind::kReduce && !root) || (share.kind == Kind::kMessage && root)) output.bytes = 0;
  return {input, output};
}

// All ranks get the same bits. A sum starts from the last rank, since NCCL promises no order.
void Compute(const Collective& collective) {
  std::vector<char> result;
  for (const auto& [seat, share] : collective.shares | std::views::reverse) {
    const int64_t bytes = AccessesOf(share, seat, collective.size).first.bytes;
    const auto* input = static_cast<const char*>(share.input);
    if (Sums(share.kind) && !result.empty()) {
      kTypes.at(share.type).add(result, input);
    } else {
      result.insert(result.begin(), input, input + bytes);
    }
  }
  for (const auto& [seat, share] : collective.shares) {
    const int64_t bytes = AccessesOf(share, seat, collective.size).second.bytes;
    std::copy_n(result.data() + (share.kind == Kind::kReduceScatter ? seat * bytes : 0), bytes,
                static_cast<char*>(share.output));
  }
}

// A collective runs once the stream of every rank in it has come to it.
bool Meet(Machine& machine, Clique& clique, Collective& collective) {
  if (collective.done) return true;
  if (clique.mismatched || clique.abandoned || std::ssize(collective.shares) < collective.size) return false;
  for (const auto& [seat, share] : collective.shares) {
    if (share.timeline->RunTo(share.tick - 1)) continue;
    if (share.timeline->running()) {
      machine.Report(FaultKind::kCollectiveOrder, "deadlock: the ", share.Describe(), " on ",
                     share.timeline->name(), " is needed by earlier work of that stream");
      clique.mismatched = true;
    }
    return false;
  }
  if (!std::exchange(collective.done, true) && machine.options().arithmetic) Compute(collective);
  return true;
}

}  // namespace
}  // namespace sluice::gpu_sim

using sluice::gpu_sim::Call;
using sluice::gpu_sim::Channel;
using sluice::gpu_sim::Collective;
using sluice::gpu_sim::FaultKind;
using sluice::gpu_sim::Kind;
using sluice::gpu_sim::Machine;
using sluice::gpu_sim::Request;

struct ncclComm {
  std::shared_ptr<sluice::gpu_sim::Clique> clique;
  int rank = 0;
  int gpu = 0;
  std::map<std::pair<Channel, int>, size_t> issued;  // By channel and seat.
  sluice::gpu_sim::Timeline* timeline = nullptr;     // Of the last collective.
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
  std::shared_ptr<int> graphs = std::make_shared<int>();  // Each captured collective holds it.
  bool finalized = false;
  // A call that returned ncclInProgress, which goes on each time that its state is asked for.
  std::function<bool()> unfinished;

  bool ExpectIdle(Machine& machine, const char* call) const {
    machine.ExpectGpu(gpu, call);
    if (!unfinished && !finalized) return true;
    machine.Report(FaultKind::kMisuse, call, " on a communicator that is busy or finalized");
    return false;
  }

  Collective& Join(Machine& machine, const Request& request) {
    std::deque<Collective>& collectives = clique->collectives[request.channel];
    const size_t number = issued[{request.channel, request.seat}]++;
    const bool message = request.share.kind == Kind::kMessage;
    if (message && number == 0) machine.Stall(gpu, "the first message between two ranks");
    if (collectives.size() == number) collectives.push_back({.size = message ? 2 : clique->size});
    Collective& collective = collectives[number];
    for (const auto& [seat, other] : collective.shares) {
      if (other.Describe() == request.share.Describe()) continue;
      machine.Report(FaultKind::kCollectiveOrder, "rank ", rank, " has the ", request.share.Describe(),
                     " where another has the ", other.Describe());
      clique->mismatched = true;
    }
    collective.shares[request.seat] = request.share;
    return collective;
  }

  // A group is one kernel, whose parts go on independently.
  void Enqueue(Machine& machine, const std::vector<Request>& requests) {
    sluice::gpu_sim::Work work{.name = "a collective", .collective = true};
    for (const Request& request : requests) {
      const auto [input, output] = AccessesOf(request.share, request.seat, clique->size);
      work.accesses.insert(work.accesses.end(), {input, output});
    }
    work.queue = [this, &machine, requests, held = graphs](sluice::gpu_sim::Work& queued,
                                                           sluice::gpu_sim::Timeline* on) {
      timeline = on;
      std::vector<Collective*> parts;
      for (Request request : requests) {
        request.share.timeline = on;
        request.share.tick = on->submitted() + 1;
        parts.push_back(&Join(machine, request));
      }
      queued.ready = [&machine, clique = clique, aborted = aborted, parts] {
        return *aborted ||
               std::ranges::all_of(parts, [&](Collective* part) { return Meet(machine, *clique, *part); });
      };
      ++machine.counts().collectives;
    };
    machine.Submit(requests[0].share.timeline, std::move(work));
  }

  // The real one would wait for ever.
  void ExpectNoGraphs(Machine& machine, const char* call) const {
    if (graphs.use_count() > 1) machine.Report(FaultKind::kStall, call, " while a graph has its collectives");
  }
};

namespace sluice::gpu_sim {
namespace {

ncclResult_t Ask(ncclComm_t comm, cudaStream_t stream, Request request, ncclRedOp_t op = ncclSum) {
  Share& share = request.share;
  const auto outside = [&](int rank) { return rank < 0 || rank >= comm->clique->size; };
  const auto [sender, receiver] = request.channel;
  if (op != ncclSum || !kTypes.contains(share.type) || stream == nullptr || outside(share.root) ||
      (share.kind == Kind::kMessage && (outside(sender) || outside(receiver))))
    return ncclInvalidArgument;
  share.timeline = TimelineOf(stream);
  {
    const Call machine;
    share.captured = machine->IsCapturing(share.timeline);
    if (!comm->ExpectIdle(*machine, "a collective")) return ncclInvalidUsage;
    if (group_comm != nullptr && (group_comm != comm || group_requests[0].share.timeline != share.timeline)) {
      machine->Report(FaultKind::kMisuse, "a group over several communicators or streams is not simulated");
      return ncclInvalidUsage;
    }
    machine->Load(comm->gpu, &kTypes.at(share.type).kernels[static_cast<size_t>(share.kind)],
                  "an NCCL kernel");
  }
  ncclGroupStart();
  group_comm = comm;
  group_requests.push_back(request);
  return ncclGroupEnd();
}

ncclResult_t AskAll(ncclComm_t comm, cudaStream_t stream, const Share& share, ncclRedOp_t op = ncclSum) {
  return Ask(comm, stream, {share, kEveryone, comm->rank}, op);
}

}  // namespace
}  // namespace sluice::gpu_sim

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "the simulated NCCL refused"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Call machine;
  std::memcpy(id->internal, &++sluice::gpu_sim::last_id, sizeof(int64_t));
  sluice::gpu_sim::forming[sluice::gpu_sim::last_id] = std::make_shared<sluice::gpu_sim::Clique>();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Call machine;
  int64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  const auto found = sluice::gpu_sim::forming.find(number);
  if (found == sluice::gpu_sim::forming.end() || config->blocking != 0) return ncclInvalidArgument;
  const auto clique = found->second;
  const int gpu = machine->CurrentGpu("ncclCommInitRankConfig");
  machine->Stall(gpu, "ncclCommInitRankConfig");
  if (!clique->gpus.insert(gpu).second) {
    machine->Report(FaultKind::kWrongDevice, "two NCCL ranks have GPU ", gpu);
    return ncclInvalidUsage;
  }
  clique->size = size;
  *comm = new ncclComm{.clique = clique, .rank = rank, .gpu = gpu};
  (*comm)->unfinished = [clique] { return std::ssize(clique->gpus) == clique->size; };
  return ncclInProgress;
}

// It says nothing of a peer that is gone, as the real one may not.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Call machine;
  if (comm->unfinished && machine->Random(3) == 0 && comm->unfinished()) comm->unfinished = nullptr;
  // The real one would hang, and leave the test to its deadline.
  *state = comm->clique->mismatched ? ncclInvalidUsage : comm->unfinished ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++sluice::gpu_sim::group_depth;
  return ncclSuccess;
}

// The work reaches the stream only later, so an event that is recorded too soon does not cover it.
ncclResult_t ncclGroupEnd() {
  if (sluice::gpu_sim::group_depth == 0) return ncclInvalidUsage;
  if (--sluice::gpu_sim::group_depth > 0 || sluice::gpu_sim::group_comm == nullptr) return ncclSuccess;
  const Call machine;
  ncclComm_t comm = std::exchange(sluice::gpu_sim::group_comm, nullptr);
  comm->unfinished = [comm, &machine = *machine,
                      requests = std::exchange(sluice::gpu_sim::group_requests, {})] {
    comm->Enqueue(machine, requests);
    return true;
  };
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return sluice::gpu_sim::AskAll(comm, stream, {Kind::kAllReduce, input, output, count, type}, op);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return sluice::gpu_sim::AskAll(comm, stream, {Kind::kAllGather, input, output, count, type});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return sluice::gpu_sim::AskAll(comm, stream, {Kind::kReduceScatter, input, output, count, type}, op);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return sluice::gpu_sim::AskAll(comm, stream, {Kind::kBroadcast, input, output, count, type, root});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return sluice::gpu_sim::AskAll(comm, stream, {Kind::kReduce, input, output, count, type, root}, op);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return sluice::gpu_sim::Ask(comm, stream,
                              {{Kind::kMessage, input, nullptr, count, type}, {comm->rank, peer}, 0});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return sluice::gpu_sim::Ask(comm, stream,
                              {{Kind::kMessage, nullptr, output, count, type}, {peer, comm->rank}, 1});
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Call machine;
  if (!comm->ExpectIdle(*machine, "ncclCommFinalize")) return ncclInvalidUsage;
  comm->ExpectNoGraphs(*machine, "ncclCommFinalize");
  comm->finalized = true;
  comm->unfinished = [timeline = comm->timeline] {
    return timeline == nullptr || timeline->RunTo(timeline->last_collective());
  };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Call machine;
  if (!comm->finalized || comm->unfinished)
    machine->Report(FaultKind::kMisuse, "ncclCommDestroy before the end of ncclCommFinalize");
  delete comm;
  return ncclSuccess;
}

// Ends this rank's collectives. The other ranks' go on waiting for it.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  // It waits for graphs to go, as one does that another thread is launching.
  for (int i = 0; i < 5000 && comm->graphs.use_count() > 1; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Call machine;
  comm->ExpectNoGraphs(*machine, "ncclCommAbort");
  *comm->aborted = true;
  comm->clique->abandoned = true;
  if (comm->timeline != nullptr) comm->timeline->RunTo(comm->timeline->last_collective());
  delete comm;
  return ncclSuccess;
}
