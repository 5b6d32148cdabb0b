// `sluice doctor`: what this machine offers, whether its ranks can talk, and how fast it is.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "job/planner/calibration.h"
#include "job/ranks/cluster_state.h"
#include "job/train/report.h"
#include "tools/cli/commands/commands.h"

namespace sluice {
namespace {

constexpr std::chrono::seconds kCheckTimeout(120);

void Say(const Cluster& cluster, std::string_view heading, std::string_view text) {
  if (cluster.rank() == 0) Print(absl::StrFormat("%-13s%s\n", heading, text));
}

// Null unless the library is loaded already. The engine has no headers of NVIDIA's, and opens UCC late.
template <typename Function>
Function* LoadedSymbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* symbol = dlsym(handle, name);
  dlclose(handle);
  return reinterpret_cast<Function*>(symbol);
}

// Of the libraries that the device and the collectives have loaded, as each reports it.
std::string Versions() {
  std::vector<std::string> versions;
  const auto add = [&](std::string_view name, const std::vector<int64_t>& numbers) {
    versions.push_back(absl::StrCat(name, " ", absl::StrJoin(numbers, ".")));
  };
  const auto add_decimal = [&](std::string_view name, int64_t n) {
    add(name, {n / 10000, n / 100 % 100, n % 100});
  };
  if (auto* get = LoadedSymbol<const int*()>("libdnnl.so.3", "dnnl_version"))
    add("oneDNN", {get()[0], get()[1], get()[2]});
  if (auto* get = LoadedSymbol<const char*()>("libucc.so.1", "ucc_get_version_string"))
    versions.push_back(absl::StrCat("UCC ", get()));
  if (auto* get = LoadedSymbol<const char*()>("libucp.so.0", "ucp_get_version_string"))
    versions.push_back(absl::StrCat("UCX ", get()));
  int first = 0;
  int second = 0;
  if (auto* get = LoadedSymbol<int(int*)>("libcuda.so.1", "cuDriverGetVersion"); get && get(&first) == 0)
    add("CUDA driver", {first / 1000, first % 1000 / 10});
  if (auto* get = LoadedSymbol<int(int*, int*)>("libnvrtc.so.13", "nvrtcVersion");
      get && get(&first, &second) == 0)
    add("NVRTC", {first, second});
  if (auto* get = LoadedSymbol<int64_t()>("libcublasLt.so.13", "cublasLtGetVersion"))
    add_decimal("cuBLASLt", get());
  if (auto* get = LoadedSymbol<int64_t()>("libcudnn.so.9", "cudnnGetVersion")) add_decimal("cuDNN", get());
  if (auto* get = LoadedSymbol<int(int*)>("libnccl.so.2", "ncclGetVersion"); get && get(&first) == 0)
    add_decimal("NCCL", first);
  return absl::StrJoin(versions, ", ");
}

absl::StatusOr<Backend> Open(const JobSpec& spec, const Cluster& cluster) {
  absl::StatusOr<Backend> backend = OpenBackend(spec, cluster);
  RETURN_IF_ERROR(cluster.Agree(backend.ok() ? backend->device->AttachThread() : backend.status()));
  return backend;
}

absl::Status ShowDevices(const Device& device, const Cluster& cluster) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGather(
                       absl::StrCat(device.Describe(), ", ", FormatBytes(device.AvailableBytes()), " free")));
  for (size_t rank = 0; rank < all.size(); ++rank) Say(cluster, absl::StrCat("rank ", rank), all[rank]);
  return absl::OkStatus();
}

// Keeps what the file says of all that is not measured.
absl::Status Calibrate(const JobSpec& spec, Device& device, const Cluster& cluster,
                       const std::optional<Rates::Link>& link) {
  const Rates& built_in = device.target().properties().rates;
  const std::string key = DeviceKey(spec, device.target(), RanksSharingCores(cluster));
  Rates rates = LoadRates(key, built_in).rates;
  rates.within_host = link.value_or(rates.within_host);
  RETURN_IF_ERROR(MeasureKernels(device, cluster, rates));
  if (cluster.rank() != 0) return absl::OkStatus();
  Say(cluster, "calibration",
      absl::StrFormat("%s: %.1f GFLOP/s in f32 and %.1f in bf16, %.1f GB/s of memory, %.2f us a kernel",
                      device.Describe(), rates.flops_per_second / 1e9, rates.half_flops_per_second / 1e9,
                      rates.bytes_per_second / 1e9, rates.kernel_seconds * 1e6));
  ASSIGN_OR_RETURN(const std::string path, SaveRates(key, device.Describe(), rates, built_in));
  Say(cluster, "", "saved in " + path);
  return absl::OkStatus();
}

absl::Status Examine(const DoctorOptions& options, const Cluster& cluster) {
  const JobSpec spec{.device = options.device, .threads = options.threads};
  ASSIGN_OR_RETURN(const Backend backend, Open(spec, cluster));
  const Target& target = backend.device->target();
  if (options.device == DeviceKind::kAuto && VisibleGpus() == 0)
    Say(cluster, "gpu", "none is visible, so jobs run on the CPU; a GPU needs NVIDIA's driver");
  RETURN_IF_ERROR(ShowDevices(*backend.device, cluster));

  std::optional<Rates::Link> link;
  const absl::StatusOr<Rates::Link> measured =
      cluster.size() > 1 ? MeasureLink(spec, backend, cluster) : Rates::Link();
  // Now that the collectives have loaded theirs, and even if they have failed.
  Say(cluster, "libraries", Versions());
  RETURN_IF_ERROR(measured.status());
  if (cluster.size() > 1) link = *measured;
  Say(cluster, "collectives",
      link ? absl::StrFormat(
                 "all-reduce over %d ranks is correct: each sends %.2f GB/s, and a message takes %.1f us",
                 cluster.size(), link->bytes_per_second / 1e9, link->seconds * 1e6)
           : "not tested, since there is one rank");

  const std::string key = DeviceKey(spec, target, RanksSharingCores(cluster));
  if (!options.calibrate) {
    const std::string notice = LoadRates(key, target.properties().rates).notice;
    Say(cluster, "calibration",
        notice.empty() ? "none yet, which is fine; --calibrate fits the planner's predictions to this machine"
                       : notice);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(Calibrate(spec, *backend.device, cluster, link));
  // A job of one rank has all the cores, and so rates of its own. The other ranks sleep meanwhile.
  if (cluster.rank() != 0 || DeviceKey(spec, target, 1) == key) return absl::OkStatus();
  const Cluster alone;
  ASSIGN_OR_RETURN(const Backend whole, Open(spec, alone));
  return Calibrate(spec, *whole.device, alone, link);
}

}  // namespace

int RanksOfDoctor(const DoctorOptions& options) {
  constexpr int kCpuRanks = 2;
  if (options.device == DeviceKind::kCpu) return kCpuRanks;
  // The driver starts threads, so a child asks it.
  const pid_t child = fork();
  if (child == 0) _exit(VisibleGpus());
  int status = 0;
  const bool answered = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
  return answered && WEXITSTATUS(status) > 0 ? WEXITSTATUS(status) : kCpuRanks;
}

absl::Status Doctor(const DoctorOptions& options, std::string_view version, const Cluster& cluster) {
  Say(cluster, "sluice", version);
  std::future<absl::Status> examination = std::async(std::launch::async, [&] {
    if (const absl::Status status = Examine(options, cluster); !status.ok()) cluster.Fail(status);
    return cluster.Agree(absl::OkStatus());
  });
  if (examination.wait_for(kCheckTimeout) == std::future_status::timeout) {
    cluster.Fail(absl::DeadlineExceededError(absl::StrCat(
        "the tests have not ended after ", kCheckTimeout.count(), " s: a rank or a device is stuck")));
  }
  RETURN_IF_ERROR(examination.get());
  Say(cluster, "result", "no problems found");
  return absl::OkStatus();
}

}  // namespace sluice
