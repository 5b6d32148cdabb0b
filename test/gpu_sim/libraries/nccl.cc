// NCCL's all-reduce between the GPUs of one process, through non-blocking communicators.
#include <nccl.h>

#include <algorithm>
#include <cstring>

#include "test/gpu_sim/libraries/runtime.h"

namespace sluice::gpu_sim {
namespace {

// One rank's part in a collective.
struct Share {
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  Timeline* timeline;
  int64_t tick = 0;
};

struct Collective {
  std::map<int, Share> shares;  // By rank.
  bool summed = false;
};

struct Clique {
  int size = 0;
  std::set<int> gpus;  // Of the ranks that have joined.
  std::deque<Collective> collectives;
  bool mismatched = false;
  bool abandoned = false;  // By any rank.
};

// Guarded by the machine's lock.
std::map<int64_t, std::shared_ptr<Clique>> forming;
int64_t last_id = 0;

// Sums in rank order, so that all get the same bits.
template <typename T>
void Sum(const Collective& collective) {
  std::vector<T> sums(collective.shares.at(0).count);
  for (const auto& [rank, share] : collective.shares) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<const T*>(share.input)[i];
  }
  for (const auto& [rank, share] : collective.shares) std::ranges::copy(sums, static_cast<T*>(share.output));
}

struct ElementType {
  int64_t bytes;
  void (*sum)(const Collective&);
};
// Integers wrap.
const std::map<ncclDataType_t, ElementType> kTypes = {{ncclFloat32, {4, Sum<float>}},
                                                      {ncclFloat64, {8, Sum<double>}},
                                                      {ncclInt64, {8, Sum<uint64_t>}},
                                                      {ncclInt32, {4, Sum<uint32_t>}},
                                                      {ncclUint8, {1, Sum<uint8_t>}}};

// A collective runs once every rank's stream has come to it.
bool Meet(const Clique& clique, Collective& collective, bool arithmetic) {
  if (collective.summed) return true;
  if (clique.mismatched || clique.abandoned || std::ssize(collective.shares) < clique.size) return false;
  for (const auto& [rank, share] : collective.shares) {
    if (!share.timeline->RunTo(share.tick - 1)) return false;
  }
  if (arithmetic) kTypes.at(collective.shares.at(0).type).sum(collective);
  return collective.summed = true;
}

}  // namespace
}  // namespace sluice::gpu_sim

using sluice::gpu_sim::Call;
using sluice::gpu_sim::FaultKind;
using sluice::gpu_sim::Machine;

struct ncclComm {
  std::shared_ptr<sluice::gpu_sim::Clique> clique;
  int rank = 0;
  int gpu = 0;
  size_t issued = 0;
  sluice::gpu_sim::Timeline* timeline = nullptr;  // Of the last collective.
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
  bool finalized = false;
  // A call that returned ncclInProgress, which goes on each time that its state is asked for.
  std::function<bool()> unfinished;

  bool ExpectIdle(Machine& machine, const char* call) const {
    machine.ExpectGpu(gpu, call);
    if (!unfinished && !finalized) return true;
    machine.Report(FaultKind::kMisuse, call, " on a communicator that is busy or finalized");
    return false;
  }

  void Enqueue(Machine& machine, sluice::gpu_sim::Share share) {
    if (clique->collectives.size() == issued) clique->collectives.emplace_back();
    sluice::gpu_sim::Collective& collective = clique->collectives[issued++];
    for (const auto& [other_rank, other] : collective.shares) {
      if (other.count == share.count && other.type == share.type) continue;
      machine.Report(FaultKind::kCollectiveOrder, "all-reduce ", issued, " has ", share.count,
                     " elements of type ", share.type, " on rank ", rank, ", but ", other.count, " of type ",
                     other.type, " on rank ", other_rank);
      clique->mismatched = true;
    }
    timeline = share.timeline;
    share.tick = timeline->submitted() + 1;
    collective.shares[rank] = share;
    ++machine.counts().collectives;
    const int64_t bytes = static_cast<int64_t>(share.count) * sluice::gpu_sim::kTypes.at(share.type).bytes;
    const auto ready = [clique = clique, aborted = aborted, &collective,
                        arithmetic = machine.options().arithmetic] {
      return *aborted || Meet(*clique, collective, arithmetic);
    };
    machine.Submit(timeline, {.name = "an all-reduce",
                              .accesses = {{share.input, bytes, false}, {share.output, bytes, true}},
                              .ready = ready,
                              .collective = true});
  }
};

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

// It reaches the stream only later, so an event that is recorded too soon does not cover it.
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  const Call machine;
  if (op != ncclSum || !sluice::gpu_sim::kTypes.contains(type) || stream == nullptr)
    return ncclInvalidArgument;
  if (!comm->ExpectIdle(*machine, "ncclAllReduce")) return ncclInvalidUsage;
  machine->Load(comm->gpu, &sluice::gpu_sim::kTypes.at(type), "an NCCL kernel");
  comm->unfinished = [=, &machine = *machine] {
    comm->Enqueue(machine, {input, output, count, type, sluice::gpu_sim::TimelineOf(stream)});
    return true;
  };
  return ncclInProgress;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Call machine;
  if (!comm->ExpectIdle(*machine, "ncclCommFinalize")) return ncclInvalidUsage;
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
  const Call machine;
  *comm->aborted = true;
  comm->clique->abandoned = true;
  if (comm->timeline != nullptr) comm->timeline->RunTo(comm->timeline->last_collective());
  delete comm;
  return ncclSuccess;
}
