// Capture and replay on one simulated stream, and the calls that a capture forbids.
#include <gtest/gtest.h>

#include <thread>

#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/kernels/run_case.h"

namespace sluice::gpu_sim {
namespace {

struct Gpu {
  // From one of three numbers in pinned memory to another.
  absl::Status Copy(Stream& on, int to, int from) const { return on.Copy(&at(to), &at(from), sizeof(int)); }
  int& at(int index) const { return static_cast<int*>(memory.get())[index]; }
  std::unique_ptr<Replay> CaptureCopy(int to, int from) const {
    return stream->Capture([&] { return Copy(*stream, to, from); }).value();
  }

  Simulation simulation;
  std::unique_ptr<Device> device = Plugin().create_device(0).value();
  Memory memory = device->Allocate(3 * sizeof(int), MemoryKind::kHost).value();
  std::unique_ptr<Stream> stream = device->CreateStream().value();
  std::unique_ptr<Stream> other = device->CreateStream().value();
  std::unique_ptr<Event> event = device->CreateEvent(/*timed=*/false).value();
};

TEST(SimulatedCapture, RunsNothingAndFreezesArguments) {
  Gpu gpu;
  gpu.at(0) = 10;
  gpu.at(1) = 11;
  gpu.at(2) = 12;
  int to = 1;
  const auto replay = gpu.stream->Capture([&] { return gpu.Copy(*gpu.stream, to, 0); }).value();
  ASSERT_EQ(gpu.stream->Synchronize(), absl::OkStatus());
  EXPECT_EQ(gpu.at(1), 11);
  EXPECT_EQ(gpu.simulation.TakeCounts().launches, 0);
  to = 2;
  for (const int value : {20, 30}) {
    gpu.at(0) = value;
    ASSERT_EQ(replay->Launch(), absl::OkStatus());
    ASSERT_EQ(gpu.stream->Synchronize(), absl::OkStatus());
    EXPECT_EQ(gpu.at(1), value);
    EXPECT_EQ(gpu.at(2), 12);
  }
  EXPECT_EQ(gpu.simulation.TakeCounts().launches, 2);
  ExpectNoFaults(gpu.simulation);
}

TEST(SimulatedCapture, EachReplayIsCheckedForOrder) {
  const Gpu gpu;
  const auto replay = gpu.CaptureCopy(1, 0);
  ASSERT_EQ(replay->Launch(), absl::OkStatus());
  ASSERT_EQ(gpu.stream->Record(*gpu.event), absl::OkStatus());
  ASSERT_EQ(gpu.other->Wait(*gpu.event), absl::OkStatus());
  ASSERT_EQ(gpu.Copy(*gpu.other, 2, 1), absl::OkStatus());
  ExpectNoFaults(gpu.simulation);
  ASSERT_EQ(replay->Launch(), absl::OkStatus());
  ExpectFault(gpu.simulation, FaultKind::kUnorderedAccess);
}

TEST(SimulatedCapture, AReplayOfFreedMemoryIsAFault) {
  Gpu gpu;
  const auto replay = gpu.CaptureCopy(1, 0);
  gpu.memory.reset();
  ASSERT_EQ(replay->Launch(), absl::OkStatus());
  ExpectFault(gpu.simulation, FaultKind::kMisuse);
}

TEST(SimulatedCapture, MakingAGraphInAWarmStepIsAStall) {
  Gpu gpu;
  const auto replay = gpu.CaptureCopy(1, 0);
  gpu.simulation.SetWarm(true);
  ASSERT_EQ(replay->Launch(), absl::OkStatus());
  ExpectNoFaults(gpu.simulation);
  const auto late = gpu.CaptureCopy(2, 0);
  ExpectFault(gpu.simulation, FaultKind::kStall);
}

TEST(SimulatedCapture, IllegalCallsSpoilItAndLeaveTheStreamUsable) {
  const std::pair<std::string_view, absl::Status (*)(const Gpu&)> calls[] = {
      {"cudaStreamSynchronize", [](const Gpu& gpu) { return gpu.stream->Synchronize(); }},
      {"cudaStreamSynchronize", [](const Gpu& gpu) { return gpu.other->Synchronize(); }},
      {"cudaEventQuery", [](const Gpu& gpu) { return gpu.event->Done().status(); }},
      {"an allocation", [](const Gpu& gpu) { return gpu.device->Allocate(8, MemoryKind::kDevice).status(); }},
      {"a wait", [](const Gpu& gpu) { return gpu.stream->Wait(*gpu.event); }},
      {"on another stream", [](const Gpu& gpu) { return gpu.Copy(*gpu.other, 2, 0); }},
      {"another capture", [](const Gpu& gpu) { return gpu.stream->Capture(absl::OkStatus).status(); }},
      {"from another thread", [](const Gpu& gpu) {
         std::jthread([&] { gpu.Copy(*gpu.stream, 2, 0).IgnoreError(); }).join();
         return absl::OkStatus();
       }}};
  for (const auto& [words, call] : calls) {
    SCOPED_TRACE(words);
    const Gpu gpu;
    ASSERT_EQ(gpu.other->Record(*gpu.event), absl::OkStatus());
    const auto ignoring_the_error = [&] {
      call(gpu).IgnoreError();
      return gpu.Copy(*gpu.stream, 2, 0);
    };
    gpu.at(0) = 7;
    gpu.at(2) = 0;
    EXPECT_FALSE(gpu.stream->Capture(ignoring_the_error).ok());
    ASSERT_EQ(gpu.Copy(*gpu.stream, 1, 0), absl::OkStatus());
    ASSERT_EQ(gpu.stream->Synchronize(), absl::OkStatus());
    EXPECT_EQ(gpu.at(1), 7);
    EXPECT_EQ(gpu.at(2), 0);
    const std::vector<Fault> faults = gpu.simulation.faults();
    ASSERT_EQ(faults.size(), 1);
    EXPECT_EQ(faults[0].kind, FaultKind::kIllegalInCapture);
    EXPECT_NE(faults[0].message.find(words), std::string::npos) << faults[0].message;
  }
}

TEST(SimulatedCapture, OtherThreadsMayAllocateAndWaitMeanwhile) {
  const Gpu gpu;
  const auto elsewhere = [&] {
    EXPECT_EQ(gpu.device->AttachThread(), absl::OkStatus());
    EXPECT_EQ(gpu.device->Allocate(8, MemoryKind::kDevice).status(), absl::OkStatus());
    EXPECT_EQ(gpu.other->Synchronize(), absl::OkStatus());
  };
  const auto issue = [&] {
    std::jthread(elsewhere).join();
    return gpu.Copy(*gpu.stream, 1, 0);
  };
  EXPECT_EQ(gpu.stream->Capture(issue).status(), absl::OkStatus());
  ExpectNoFaults(gpu.simulation);
}

// Each launch is captured, and only its replay runs.
class ReplayingDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto real, ForwardingDevice::Prepare(spec, stream));
    return std::make_unique<WrappedKernel>(
        std::move(real), [](Kernel& kernel, Stream& on, const KernelArgs& args) -> absl::Status {
          ASSIGN_OR_RETURN(const auto replay, on.Capture([&] { return kernel.Launch(on, args); }));
          return replay->Launch();
        });
  }
};

TEST(SimulatedCapture, TheOpTablePassesAsReplays) {
  const Simulation simulation({.seed = 2});
  ReplayingDevice device(Plugin().create_device(0).value());
  const auto stream = device.CreateStream().value();
  for (const test::OpCase& entry : test::CudaOpTable())
    EXPECT_EQ(test::RunCase(device, entry, entry.Expected(), stream.get()), absl::OkStatus()) << entry;
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
