// What the op table cannot say about the CPU back end.
#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "kernels/cpu/device.h"
#include "kernels/cpu/host.h"
#include "test/kernels/cpu_devices.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

class ConvSweep : public testing::Test {
 protected:
  int64_t Draw(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }
  Shape DrawPair(int64_t low, int64_t high) { return {Draw(low, high), Draw(low, high)}; }

  void Check(const ConvSizes& sizes) {
    for (const OpCase& entry : ConvCases(random_, "sweep", sizes)) {
      const Arrays expected = entry.Expected();
      for (const auto& device : CpuDevices()) ASSERT_EQ(RunCase(*device, entry, expected), absl::OkStatus());
    }
  }

 private:
  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(ConvSweep, AnyGeometry) {
  for (int i = 0; i < 150; ++i) {
    const int64_t groups = i % 5 == 0 ? Draw(2, 3) : 1;
    const int64_t channels = Draw(1, 20);
    ConvSizes sizes{{Draw(1, 3), groups * channels},
                    {groups * Draw(1, 35), channels},
                    DrawPair(1, 4),
                    DrawPair(0, 3),
                    DrawPair(1, 3),
                    groups};
    for (size_t axis = 0; axis < 2; ++axis) {
      sizes.w.push_back(Draw(1, 4));
      const int64_t least = (sizes.w.back() - 1) * sizes.dilations[axis] + 1 - 2 * sizes.pads[axis];
      sizes.x.push_back(std::max<int64_t>(least, 1) + Draw(0, 9));
    }
    Check(sizes);
  }
}

TEST_F(ConvSweep, WinogradSizes) {
  for (int i = 0; i < 10; ++i) {
    const int64_t channels = 16 * Draw(2, 5);
    Check({{Draw(1, 6), channels, Draw(3, 18), Draw(3, 18)},
           {16 * Draw(1, 5), channels, 3, 3},
           {1, 1},
           DrawPair(0, 3)});
  }
}

// Neither the transformed weights nor the transformed images fit in a thread's workspace.
TEST_F(ConvSweep, WinogradInBlocks) { Check({{9, 528, 7, 15}, {80, 528, 3, 3}, {1, 1}, {1, 1}}); }

TEST_F(ConvSweep, FewChannelsAndManyTaps) { Check({{2, 5, 14, 15}, {20, 5, 12, 12}, {1, 2}, {2, 3}}); }

TEST(CpuDeviceTest, CapsItsVectorCodeWhenAsked) {
  setenv("SLUICE_CPU_ISA", "Baseline", 1);
  EXPECT_EQ((*CreateCpuDevice(2, 1))->Describe(), "cpu (baseline, 2 threads)");
  setenv("SLUICE_CPU_ISA", "avx512", 1);
  EXPECT_EQ(*cpu::ChooseVectorCode(), cpu::SupportedVectorCode().back());
  setenv("SLUICE_CPU_ISA", "sse9", 1);
  EXPECT_EQ(CreateCpuDevice(1, 1).status(),
            absl::InvalidArgumentError("SLUICE_CPU_ISA is \"sse9\"; it must be baseline, avx2 or avx512"));
  unsetenv("SLUICE_CPU_ISA");
}

TEST(CpuDeviceTest, PlansAsItsTargetDoes) {
  const std::unique_ptr<Target> target = CreateCpuTarget(3);
  const std::unique_ptr<Device> device = *CreateCpuDevice(3, 1);
  for (const OpCase& entry : OpTable()) {
    const KernelSpec spec = *SpecOf(entry, *target);
    EXPECT_EQ(target->WorkspaceBytes(spec), device->target().WorkspaceBytes(spec)) << entry;
  }
}

TEST(CpuDeviceTest, CountsMemoryThatIsNotYetTouched) {
  const std::unique_ptr<Device> device = *CreateCpuDevice(1, 4);
  const int64_t before = device->AvailableBytes();
  constexpr int64_t kBytes = 5 << 20;
  Memory memory = *device->Allocate(kBytes, MemoryKind::kDevice);
  EXPECT_EQ(device->AvailableBytes(), before - kBytes);
  memory.reset();
  EXPECT_EQ(device->AvailableBytes(), before);
}

TEST(CpuDeviceTest, TimesEvents) {
  const std::unique_ptr<Device> device = *CreateCpuDevice(1, 1);
  const std::unique_ptr<Stream> stream = *device->CreateStream();
  const std::unique_ptr<Event> start = *device->CreateEvent(true);
  const std::unique_ptr<Event> end = *device->CreateEvent(true);
  ASSERT_EQ(stream->Record(*start), absl::OkStatus());
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  ASSERT_EQ(stream->Record(*end), absl::OkStatus());
  EXPECT_GE(*end->SecondsSince(*start), 0.002);
}

class HostTest : public testing::Test {
 protected:
  void SetUp() override { Write("/proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 50 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }
  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text;
  }

  const std::string root_ = testing::TempDir() + "/host";
};

TEST_F(HostTest, HasAllOfTheMachineWithoutLimits) {
  Write("/proc/self/cgroup", "0::/job\n");
  Write("/sys/fs/cgroup/job/memory.max", "max\n");
  Write("/sys/fs/cgroup/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu::AvailableHostBytes(root_), 50 * 1024);
  EXPECT_EQ(cpu::CpuQuota(root_), std::nullopt);
}

TEST_F(HostTest, RespectsEveryEnclosingGroup) {
  Write("/proc/self/cgroup", "0::/job/step\n");
  Write("/sys/fs/cgroup/job/memory.max", "9000\n");
  Write("/sys/fs/cgroup/job/memory.current", "4000\n");
  Write("/sys/fs/cgroup/job/memory.stat", "anon 2500\ninactive_file 1000\nactive_file 500\n");
  Write("/sys/fs/cgroup/job/step/memory.max", "8000\n");
  Write("/sys/fs/cgroup/cpu.max", "250000 100000\n");
  Write("/sys/fs/cgroup/job/step/cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu::AvailableHostBytes(root_), 6500);
  EXPECT_EQ(cpu::CpuQuota(root_), 2.5);
}

TEST_F(HostTest, ReadsVersionOneGroups) {
  Write("/proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n");
  Write("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9000\n");
  Write("/sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4000\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "50000\n");
  Write("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu::AvailableHostBytes(root_), 5000);
  EXPECT_EQ(cpu::CpuQuota(root_), 0.5);
}

}  // namespace
}  // namespace sluice::test
