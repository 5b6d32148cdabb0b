// The op table on a GPU, with a test for each case. tools/machine_check/cases.py runs it, and starts it again
// after a case that ends the process.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "test/gpu_sim/forwarding.h"
#include "test/kernels/library_cases.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

// Launches each kernel on copies of its operands that have allocations of their own, of just their sizes.
// A sanitizer sees no fault in an access that stays within one allocation, as all of a case's would.
class SeparatingDevice final : public gpu_sim::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto kernel, ForwardingDevice::Prepare(spec, stream));
    return std::make_unique<gpu_sim::WrappedKernel>(std::move(kernel),
                                                    std::bind_front(&SeparatingDevice::Launch, this, spec));
  }

 private:
  absl::Status Launch(const KernelSpec& spec, Kernel& kernel, Stream& stream, const KernelArgs& args) {
    // By the address given, so that an output stays over its input.
    std::map<void*, int64_t> sizes{{args.workspace, target().WorkspaceBytes(spec)}};
    const auto measure = [&](std::span<void* const> addresses, const std::vector<TensorType>& types) {
      for (size_t i = 0; i < types.size(); ++i)
        sizes[addresses[i]] = std::max(sizes[addresses[i]], types[i].bytes());
    };
    measure(args.inputs, spec.inputs);
    measure(args.outputs, spec.outputs);
    std::map<void*, Memory> copies;
    for (const auto& [address, bytes] : sizes) {
      ASSIGN_OR_RETURN(copies[address], Allocate(bytes, MemoryKind::kDevice));
      RETURN_IF_ERROR(stream.Copy(copies[address].get(), address, bytes));
    }
    const auto copies_of = [&](std::span<void* const> addresses) {
      std::vector<void*> moved(addresses.size());
      std::ranges::transform(addresses, moved.begin(), [&](void* address) { return copies[address].get(); });
      return moved;
    };
    RETURN_IF_ERROR(kernel.Launch(
        stream, {copies_of(args.inputs), copies_of(args.outputs), copies[args.workspace].get()}));
    for (const auto& [address, bytes] : sizes)
      RETURN_IF_ERROR(stream.Copy(address, copies[address].get(), bytes));
    return stream.Synchronize();
  }
};

std::vector<OpCase> CasesIfThereIsAGpu() {
  if (VisibleGpus() == 0) return {};
  std::vector<OpCase> cases = LibraryCases();
  cases.insert(cases.begin(), CudaOpTable().begin(), CudaOpTable().end());
  return cases;
}

// Without a GPU these two are skipped in place of all.
TEST(Gpu, HasItsPlugIn) {
  if (VisibleGpus() == 0) GTEST_SKIP() << "there is no GPU";
  EXPECT_EQ(LoadCudaPlugin().status(), absl::OkStatus());
}

TEST(Gpu, DrawsOneMaskForAttentionAndItsGradient) {
  if (VisibleGpus() == 0) GTEST_SKIP() << "there is no GPU";
  const auto device = LoadCudaPlugin().value()->create_device(0).value();
  EXPECT_EQ(CheckLocalDraws(*device, *device->CreateStream().value()), absl::OkStatus());
}

class GpuOp : public testing::TestWithParam<OpCase> {
 protected:
  static absl::Status Check(const OpCase& entry) {
    if (stream == nullptr) RETURN_IF_ERROR(Open());
    return RunCase(*device, entry, entry.Expected(), stream.get());
  }

  // After an illegal address every call fails, and would be blamed on the cases that follow.
  void TearDown() override {
    const absl::Status status = stream == nullptr ? absl::OkStatus() : stream->Synchronize();
    if (status.ok()) return;
    ADD_FAILURE() << "only a new process can use the GPU again: " << status;
    std::fflush(stdout);
    std::_Exit(EXIT_FAILURE);
  }

  static void TearDownTestSuite() {
    stream.reset();
    device.reset();
  }

 private:
  static absl::Status Open() {
    ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadCudaPlugin());
    ASSIGN_OR_RETURN(device, plugin->create_device(0));
    if (std::getenv("SLUICE_TEST_SEPARATE_OPERANDS") != nullptr)
      device = std::make_unique<SeparatingDevice>(std::move(device));
    ASSIGN_OR_RETURN(stream, device->CreateStream());
    return absl::OkStatus();
  }

  // One for all cases, since the libraries' handles are slow to make.
  static inline std::unique_ptr<Device> device;
  static inline std::unique_ptr<Stream> stream;
};

TEST_P(GpuOp, MatchesTheReference) { EXPECT_EQ(Check(GetParam()), absl::OkStatus()); }

INSTANTIATE_TEST_SUITE_P(, GpuOp, testing::ValuesIn(CasesIfThereIsAGpu()), testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuOp);

}  // namespace
}  // namespace sluice::test
