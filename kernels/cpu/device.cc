#include "kernels/cpu/device.h"

#include <omp.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "core/base/plural.h"
#include "core/base/status.h"
#include "core/graph/op.h"
#include "kernels/cpu/gemm/onednn.h"
#include "kernels/cpu/gemm/packing.h"
#include "kernels/cpu/runtime/host.h"
#include "kernels/cpu/runtime/isa.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice {
namespace cpu {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(const Context& context)
      : context_(context),
        properties_{.name = "cpu",
                    // HWIO: a matrix with a row for each tap and input channel.
                    .conv_weight_layout = Layout({2, 3, 1, 0}),
                    .epilogues = true,
                    .native_bf16 = ProductSpeedup(DType::kBF16, context) > 1,
                    .native_f16 = ProductSpeedup(DType::kF16, context) > 1,
                    .rates = {.flops_per_second = 1e10 * context.code->lanes * context.threads,
                              .half_flops_per_second = 1e10 * context.code->lanes * context.threads *
                                                       ProductSpeedup(DType::kBF16, context),
                              .bytes_per_second = 1.2e10 * std::sqrt(context.threads),
                              .kernel_seconds = 1e-6,
                              .within_host = {2e9, 1e-5},
                              .between_hosts = {1e9, 5e-5},
                              .links_use_cores = true,
                              .winograd_gain = 2.7}} {}

  const Properties& properties() const override { return properties_; }
  bool HasKernel(const KernelSpec& spec) const override { return MakeKernel(spec, context_) != nullptr; }

  int64_t WorkspaceBytes(const KernelSpec& spec) const override {
    const std::unique_ptr<CpuKernel> kernel = MakeKernel(spec, context_);
    return kernel ? kernel->workspace_bytes() : 0;
  }
  std::optional<Attrs> WeightPacking(const KernelSpec& spec) const override {
    return cpu::WeightPacking(spec, context_.For(spec));
  }

 private:
  Context context_;
  Properties properties_;
};

// A CPU stream's work is done by the time it is recorded, so an event is only a time.
class CpuEvent final : public Event {
 public:
  explicit CpuEvent(bool timed) : timed_(timed) {}

  void Record() {
    if (timed_) time_ = Clock::now();
  }
  absl::StatusOr<bool> Done() override { return true; }
  absl::StatusOr<double> SecondsSince(const Event& earlier) override {
    return std::chrono::duration<double>(time_.load() - static_cast<const CpuEvent&>(earlier).time_.load())
        .count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool timed_;
  std::atomic<Clock::time_point> time_;
};

class CpuStream final : public Stream {
 public:
  absl::Status Copy(void* destination, const void* source, int64_t bytes) override {
    if (bytes > 0) std::memmove(destination, source, bytes);
    return absl::OkStatus();
  }
  absl::Status Record(Event& event) override {
    static_cast<CpuEvent&>(event).Record();
    return absl::OkStatus();
  }
  absl::Status Wait(Event& /*event*/) override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  void* native_handle() override { return nullptr; }
};

// The stated frequency leaves out boosting, so this times a chain of multiplications, which take three cycles
// each.
double CyclesPerSecond() {
  constexpr int kLinks = 100'000;
  constexpr int kTries = 5;
  double least = HUGE_VAL;
  for (int i = 0; i < kTries; ++i) {
    const auto start = std::chrono::steady_clock::now();
    uint64_t value = 3;
    for (int link = 0; link < kLinks; ++link) asm volatile("imul %0, %0" : "+r"(value));
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return 3 * kLinks / least;
}

class CpuDevice final : public Device {
 public:
  CpuDevice(const Context& context, int local_ranks)
      : context_(context), target_(context), share_(AvailableHostBytes() / local_ranks) {}

  const Target& target() const override { return target_; }
  std::string Describe() const override {
    return absl::StrCat("cpu (", context_.code->name, ", ", Plural(context_.threads, "thread"), ")");
  }
  std::optional<double> PeakFlops(Precision precision) const override {
    constexpr int kFlopsPerLane = 4;  // In a cycle: two units that each multiply and add.
    const double f32 = CyclesPerSecond() * context_.threads * context_.code->lanes * kFlopsPerLane;
    if (precision != Precision::kBf16 && precision != Precision::kF16) return f32;
    return f32 * std::max<double>(
                     ProductSpeedup(precision == Precision::kBf16 ? DType::kBF16 : DType::kF16, context_), 1);
  }
  // The host does not miss memory until it is touched, so the device counts its own.
  int64_t AvailableBytes() const override {
    return std::clamp<int64_t>(share_ - allocated_, 0, AvailableHostBytes());
  }

  absl::Status AttachThread() override {
    omp_set_num_threads(context_.threads);
    return absl::OkStatus();
  }

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind /*kind*/) override {
    const bool huge = bytes >= kHugePage;
    void* address = nullptr;
    if (posix_memalign(&address, huge ? kHugePage : kBufferAlignment, std::max<int64_t>(bytes, 1)) != 0) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(bytes), " of memory"));
    }
    // Only advice: where it is refused, small pages serve.
    if (huge) madvise(address, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    allocated_ += bytes;
    return Memory(address, [this, bytes](void* freed) {
      std::free(freed);
      allocated_ -= bytes;
    });
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return std::make_unique<CpuStream>(); }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed) override {
    return std::make_unique<CpuEvent>(timed);
  }
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& /*stream*/) override {
    std::unique_ptr<CpuKernel> kernel = MakeKernel(spec, context_);
    if (!kernel) return Failed("the CPU has no kernel for ", ToString(spec));
    RETURN_IF_ERROR(kernel->Prepare());
    return kernel;
  }

 private:
  Context context_;
  CpuTarget target_;
  int64_t share_;
  std::atomic<int64_t> allocated_ = 0;
};

}  // namespace

std::unique_ptr<Device> CreateDeviceWith(const VectorCode& code, int threads, int local_ranks,
                                         bool same_bits) {
  return std::make_unique<CpuDevice>(
      Context{&code, threads, same_bits ? std::optional(threads) : std::nullopt}, local_ranks);
}

}  // namespace cpu

std::unique_ptr<Target> CreateCpuTarget(int threads, bool same_bits) {
  // A bad SLUICE_CPU_ISA is reported when a device is made.
  const cpu::VectorCode* code = cpu::ChooseVectorCode().value_or(cpu::SupportedVectorCode().back());
  threads = std::max(threads, 1);
  return std::make_unique<cpu::CpuTarget>(
      cpu::Context{code, threads, same_bits ? std::optional(threads) : std::nullopt});
}

absl::StatusOr<std::unique_ptr<Device>> CreateCpuDevice(int threads, int local_ranks) {
  if (threads < 1) return Invalid("a CPU device needs at least 1 thread, not ", threads);
  if (local_ranks < 1) return Invalid("a host needs at least 1 rank, not ", local_ranks);
  ASSIGN_OR_RETURN(const cpu::VectorCode* code, cpu::ChooseVectorCode());
  return cpu::CreateDeviceWith(*code, threads, local_ranks);
}

int AvailableCores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : static_cast<int>(std::thread::hardware_concurrency());
  // Rounded down: a team that outruns its quota is paused as a whole.
  if (const std::optional<double> quota = cpu::CpuQuota()) cores = std::min(cores, static_cast<int>(*quota));
  return std::max(cores, 1);
}

}  // namespace sluice
