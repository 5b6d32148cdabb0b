#include "job/ranks/backend.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/cpu/cpu_communicators.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "job/ranks/cluster_state.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/runtime/isa.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/target.h"

namespace sluice {
namespace {

bool UsesCuda(const JobSpec& spec, bool in_process) {
  return spec.device == DeviceKind::kCuda ||
         (spec.device == DeviceKind::kAuto && !in_process && VisibleGpus() > 0);
}

// The UUIDs of a rank's GPUs, from the one that it would like best.
std::string GpuWishes(const Cluster::State& rank, std::vector<std::string> gpus) {
  if (!gpus.empty()) std::ranges::rotate(gpus, gpus.begin() + rank.local_rank % std::ssize(gpus));
  return absl::StrJoin(gpus, " ");
}

// Ranks may each see all of a host's GPUs, or some, or just their own, and each numbers them from 0.
absl::StatusOr<std::string> ChooseGpu(const Peers& peers, const std::vector<std::string>& wishes) {
  std::map<std::string_view, int> owners;
  std::string chosen;
  for (int rank = 0; rank < peers.size(); ++rank) {
    const std::vector<std::string_view> gpus = absl::StrSplit(wishes[rank], ' ', absl::SkipEmpty());
    if (gpus.empty()) continue;
    const auto gpu = std::ranges::find_if(gpus, [&](std::string_view id) {
      return owners.try_emplace(id, rank).second || RanksMayShareGpus();
    });
    if (gpu == gpus.end()) {
      int neighbours = 0;
      for (int other = 0; other < peers.size(); ++other)
        neighbours += peers.NodeOf(other) == peers.NodeOf(rank) ? 1 : 0;
      return WithCause({Cause::Kind::kDevice},
                       Invalid("the host of rank ", rank, " has ", Plural(neighbours, "rank"), " but ",
                               Plural(std::ssize(gpus), "GPU"), " that it sees, and rank ", owners[gpus[0]],
                               " has taken the one with UUID ", gpus[0],
                               "; each rank needs its own, so start fewer ranks, or set the device to cpu"));
    }
    if (rank == peers.rank()) chosen = *gpu;
  }
  return chosen;
}

absl::StatusOr<Backend> OpenCuda(const Peers& peers, const absl::StatusOr<std::vector<std::string>>& gpus,
                                 const std::vector<std::string>& wishes) {
  RETURN_IF_ERROR(cuda::CheckSwitches());
  ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadCudaPlugin());
  RETURN_IF_ERROR(gpus.status());
  ASSIGN_OR_RETURN(const std::string gpu, ChooseGpu(peers, wishes));
  absl::StatusOr<std::unique_ptr<Device>> device =
      plugin->create_device(static_cast<int>(std::ranges::find(*gpus, gpu) - gpus->begin()));
  RETURN_IF_ERROR(WithCause({Cause::Kind::kDevice}, device.status()));
  return Backend{*std::move(device), plugin->create_communicator};
}

// The least of all ranks' values.
absl::StatusOr<int> Least(Peers& peers, int own) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all, peers.AllGather(absl::StrCat(own)));
  for (const std::string& text : all) {
    int value = 0;
    if (!absl::SimpleAtoi(text, &value))
      return Invalid("all ranks must run one job, but they are out of step");
    own = std::min(own, value);
  }
  return own;
}

}  // namespace

int CpuThreads(const JobSpec& spec, int local_ranks) {
  return spec.threads.value_or(std::max(1, AvailableCores() / local_ranks));
}

absl::StatusOr<Backend> OpenBackend(const JobSpec& spec, const Cluster& cluster) {
  const Cluster::State& rank = StateOf(cluster);
  // Rounding depends on the vector code and on the number of threads, so on unlike ranks the copies of a
  // weight would drift apart. Every rank takes part, also one that has found a GPU or a bad setting.
  const std::vector<const cpu::VectorCode*> codes = cpu::SupportedVectorCode();
  const absl::StatusOr<const cpu::VectorCode*> own_code = cpu::ChooseVectorCode();
  const auto own_index = std::ranges::find(codes, own_code.value_or(codes[0])) - codes.begin();
  ASSIGN_OR_RETURN(const int code, Least(*rank.peers, static_cast<int>(own_index)));
  ASSIGN_OR_RETURN(const int threads, Least(*rank.peers, CpuThreads(spec, RanksSharingCores(cluster))));

  const bool on_gpu = UsesCuda(spec, rank.in_process);
  const absl::StatusOr<std::vector<std::string>> gpus = on_gpu ? VisibleGpuIds() : std::vector<std::string>();
  ASSIGN_OR_RETURN(const std::vector<std::string> wishes,
                   rank.peers->AllGather(gpus.ok() ? GpuWishes(rank, *gpus) : ""));
  if (on_gpu) return OpenCuda(*rank.peers, gpus, wishes);
  RETURN_IF_ERROR(own_code.status());
  std::unique_ptr<Device> device =
      cpu::CreateDeviceWith(*codes[code], threads, rank.local_size, spec.parallel.fixed_shares.has_value());
  if (rank.in_process)
    return Backend{std::move(device),
                   [](Peers& peers, Device&) { return CreateInProcessCommunicator(peers); }};
  return Backend{std::move(device), [](Peers& peers, Device&) { return CreateUccCommunicator(peers); }};
}

absl::StatusOr<std::unique_ptr<Target>> TargetFor(const JobSpec& spec, int ranks) {
  if (!UsesCuda(spec, false))
    return CreateCpuTarget(CpuThreads(spec, ranks), spec.parallel.fixed_shares.has_value());
  RETURN_IF_ERROR(cuda::CheckSwitches());
  return CreateCudaTarget();
}

std::string DeviceKey(const JobSpec& spec, const Target& target, int local_ranks) {
  const std::string& name = target.properties().name;
  if (name != "cpu") return name;
  const cpu::VectorCode* code = cpu::ChooseVectorCode().value_or(cpu::SupportedVectorCode().back());
  return absl::StrCat(name, "-", absl::AsciiStrToLower(code->name), "-", CpuThreads(spec, local_ranks),
                      "-threads");
}

}  // namespace sluice
