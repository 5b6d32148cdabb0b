#include "kernels/cuda/device.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/target.h"

namespace sluice::cuda {
namespace {

// Our kernels have machine code for sm_80, sm_90, sm_100 and sm_120, each of which serves its whole family.
// For another, the driver compiles them as they are loaded.
constexpr int kOldestArchitecture = 80;

// Not offered to plans. The libraries' code and handles, graphs and NCCL's buffers for exchanges all come
// only as a plan is loaded, and the driver rounds each allocation up.
int64_t ReserveOf(size_t total_bytes) {
  return (int64_t{512} << 20) + static_cast<int64_t>(total_bytes / 100);
}

// NVIDIA's figures for dense products, in TFLOP/s. The first whose name matches counts.
constexpr struct {
  std::string_view model;
  double f32;
  double tf32;
  double half;
} kPeaks[] = {{"A100-", 19.5, 156, 312},  {"A100 ", 19.5, 156, 312}, {"H100 PCIe", 51, 378, 756},
              {"00 NVL", 60, 417.5, 835}, {"H100", 67, 494.5, 989},  {"H200", 67, 494.5, 989}};

class CudaKernel final : public Kernel {
 public:
  explicit CudaKernel(Launcher launcher) : launcher_(std::move(launcher)) {}

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    return launcher_(static_cast<CudaStream&>(stream), args);
  }

 private:
  Launcher launcher_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::string name, int architecture)
      : ordinal_(ordinal), name_(std::move(name)), architecture_(architecture) {}

  const Target& target() const override { return *target_; }
  std::string Describe() const override { return absl::StrCat("cuda (", name_, ", GPU ", ordinal_, ")"); }

  std::optional<int> gpu() const override { return ordinal_; }

  std::optional<double> PeakFlops(Precision precision) const override {
    for (const auto& [model, f32, tf32, half] : kPeaks) {
      if (absl::StrContains(name_, model))
        return 1e12 * (precision == Precision::kF32 ? f32 : precision == Precision::kTf32 ? tf32 : half);
    }
    return std::nullopt;
  }

  int64_t AvailableBytes() const override {
    size_t free = 0;
    size_t total = 0;
    if (!Check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo").ok()) return 0;
    return std::max<int64_t>(static_cast<int64_t>(free) - ReserveOf(total), 0);
  }

  absl::Status AttachThread() override { return Check(cudaSetDevice(ordinal_), "cudaSetDevice"); }

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    const bool host = kind == MemoryKind::kHost;
    // Never null, so that an empty tensor has an address like any other.
    const size_t size = std::max<int64_t>(bytes, 1);
    void* data = nullptr;
    RETURN_IF_ERROR(Check(host ? cudaHostAlloc(&data, size, cudaHostAllocDefault) : cudaMalloc(&data, size),
                          absl::StrCat("allocating ", FormatBytes(bytes),
                                       host ? " of pinned memory for " : " on ", Describe())));
    return Memory(data, [host, ordinal = ordinal_](void* address) {
      // A thread that never attached would otherwise start a context on GPU 0.
      cudaSetDevice(ordinal);
      (host ? cudaFreeHost : cudaFree)(address);
    });
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return cuda::CreateStream(); }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed) override { return cuda::CreateEvent(timed); }

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    const Preparer prepare = KernelEntry::Find(*spec.op);
    if (prepare == nullptr) return Failed("the CUDA back end has no kernel for ", spec.op->name);
    absl::StatusOr<Launcher> launcher = prepare(
        {spec, static_cast<CudaStream&>(stream), target_->WorkspaceBytes(spec), architecture_, this, name_});
    if (!launcher.ok()) return Annotate(ToString(spec), launcher.status());
    return std::make_unique<CudaKernel>(*std::move(launcher));
  }

 private:
  int ordinal_;
  std::string name_;
  int architecture_;
  std::unique_ptr<Target> target_ = CreateCudaTarget();
};

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int ordinal) {
  RETURN_IF_ERROR(CheckChoiceLog());
  int count = 0;
  RETURN_IF_ERROR(Check(cudaGetDeviceCount(&count), "CUDA does not start"));
  if (ordinal < 0 || ordinal >= count)
    return Invalid("there is no GPU ", ordinal, ": ", count, " are visible");
  cudaDeviceProp properties{};
  RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties"));
  const int architecture = properties.major * 10 + properties.minor;
  if (architecture < kOldestArchitecture) {
    return Invalid("GPU ", ordinal, " (", properties.name, ") is sm_", architecture, ", and Sluice needs sm_",
                   kOldestArchitecture, " or later; choose the device cpu");
  }
  auto device = std::make_unique<CudaDevice>(ordinal, properties.name, architecture);
  RETURN_IF_ERROR(device->AttachThread());
  RETURN_IF_ERROR(LoadOwnKernels());
  return device;
}

}  // namespace
}  // namespace sluice::cuda

absl::StatusOr<std::unique_ptr<sluice::Device>> sluice::CreateCudaDevice(int ordinal) {
  return cuda::CreateDevice(ordinal);
}
