#include "job/backend.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "comm/cpu_communicators.h"
#include "comm/peers.h"
#include "core/status.h"
#include "job/cluster_state.h"
#include "job/cuda/loader.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/isa.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/target.h"

namespace sluice {
namespace {

int CpuThreads(const JobSpec& spec, int local_ranks) {
  return spec.threads.value_or(std::max(1, AvailableCores() / local_ranks));
}

bool UsesCuda(const JobSpec& spec, bool in_process) {
  return spec.device == DeviceKind::kCuda ||
         (spec.device == DeviceKind::kAuto && !in_process && VisibleGpus() > 0);
}

absl::StatusOr<Backend> OpenCuda(const Cluster::State& rank) {
  RETURN_IF_ERROR(cuda::CheckSwitches());
  ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadCudaPlugin());
  const int gpus = VisibleGpus();
  if (rank.local_size > gpus && !RanksMayShareGpus()) {
    return Invalid("this host has ", rank.local_size, " ranks but ", gpus, gpus == 1 ? " GPU" : " GPUs",
                   ", and each rank needs its own; start fewer ranks, or set the device to cpu");
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, plugin->create_device(rank.local_rank % gpus));
  return Backend{std::move(device), plugin->create_communicator};
}

// The least of all ranks' values.
absl::StatusOr<int> Least(Peers& peers, int own) {
  if (!SpansHosts(peers)) return own;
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

absl::StatusOr<Backend> OpenBackend(const JobSpec& spec, const Cluster& cluster) {
  const Cluster::State& rank = StateOf(cluster);
  // Rounding depends on the vector code and on the number of threads, so on unlike hosts the copies of a
  // weight would drift apart. Every rank takes part, also one that has found a GPU or a bad setting.
  const std::vector<const cpu::VectorCode*> codes = cpu::SupportedVectorCode();
  const absl::StatusOr<const cpu::VectorCode*> own_code = cpu::ChooseVectorCode();
  const auto own_index = std::ranges::find(codes, own_code.value_or(codes[0])) - codes.begin();
  ASSIGN_OR_RETURN(const int code, Least(*rank.peers, static_cast<int>(own_index)));
  ASSIGN_OR_RETURN(const int threads, Least(*rank.peers, CpuThreads(spec, rank.local_size)));

  if (UsesCuda(spec, rank.in_process)) return OpenCuda(rank);
  RETURN_IF_ERROR(own_code.status());
  std::unique_ptr<Device> device = cpu::CreateDeviceWith(*codes[code], threads, rank.local_size);
  if (rank.in_process)
    return Backend{std::move(device),
                   [](Peers& peers, Device&) { return CreateInProcessCommunicator(peers); }};
  return Backend{std::move(device), [](Peers& peers, Device&) { return CreateUccCommunicator(peers); }};
}

absl::StatusOr<std::unique_ptr<Target>> TargetFor(const JobSpec& spec, int ranks) {
  if (!UsesCuda(spec, false)) return CreateCpuTarget(CpuThreads(spec, ranks));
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
