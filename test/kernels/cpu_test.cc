// What the op table cannot say about the CPU back end.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/ops/ops.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/runtime/host.h"
#include "test/kernels/cpu_devices.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

// The case with its weights as this device packs them. No reference knows that form, so kPack is right if the
// kernel that reads it is.
OpCase WithPackedWeights(Device& device, OpCase entry, const Attrs& packing) {
  const Array weights = entry.inputs[1];
  const Layout layout = SpecOf(entry, device.target())->inputs[1].layout;
  const OpCase pack{
      .op = &ops::kPack, .attrs = packing, .inputs = {weights}, .layouts = {layout}, .tolerance = 0};
  const KernelSpec spec = *SpecOf(pack, device.target());
  const Tensor plain = Tensor::Of(weights.shape, weights.values).Cast(weights.dtype);
  std::vector<float> laid_out(plain.size());
  Relayout({weights.dtype, weights.shape}, plain.data(), layout, laid_out.data());
  std::vector<float> packed(spec.outputs[0].size());
  const Memory workspace = *device.Allocate(device.target().WorkspaceBytes(spec), MemoryKind::kDevice);
  const std::unique_ptr<Stream> stream = *device.CreateStream();
  void* const inputs[] = {laid_out.data()};
  void* const outputs[] = {packed.data()};
  EXPECT_EQ((*device.Prepare(spec, *stream))->Launch(*stream, {inputs, outputs, workspace.get()}),
            absl::OkStatus());

  entry.inputs[1] = Array(DType::kF32, spec.outputs[0].shape);
  std::ranges::copy(packed, entry.inputs[1].values.begin());
  entry.attrs.As<ops::Packing>().weight_shape = weights.shape;
  // That it writes all of its output and nothing else.
  EXPECT_EQ(RunCase(device, pack, {entry.inputs[1]}), absl::OkStatus());
  return entry;
}

class ConvSweep : public testing::Test {
 protected:
  int64_t Draw(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }
  Shape DrawPair(int64_t low, int64_t high) { return {Draw(low, high), Draw(low, high)}; }

  void Check(const ConvSizes& sizes) {
    for (const OpCase& entry : ConvCases(random_, "sweep", sizes)) Check(entry);
  }

  // Plain, and then with some epilogue, on weights that are packed if the device can do that.
  void Check(OpCase entry) {
    Arrays expected = entry.Expected();
    for (const auto& device : CpuDevices()) ASSERT_EQ(RunCase(*device, entry, expected), absl::OkStatus());
    if (entry.op == &ops::kConvGradWeight) return;
    AddEpilogue(entry, expected[0]);
    // Half of the devices, to keep the sweep short.
    for (auto i = static_cast<size_t>(Draw(0, 1)); i < CpuDevices().size(); i += 2) {
      const std::unique_ptr<Device>& device = CpuDevices()[i];
      const std::optional<Attrs> packing = device->target().WeightPacking(*SpecOf(entry, device->target()));
      const bool packs = packing && Draw(0, 3) > 0;
      ASSERT_EQ(RunCase(*device, packs ? WithPackedWeights(*device, entry, *packing) : entry, expected),
                absl::OkStatus());
    }
  }

  void CheckInBf16(OpCase entry) {
    for (Array& input : entry.inputs) {
      input.dtype = DType::kBF16;
      for (double& value : input.values) value = RoundTo(DType::kBF16, value);
    }
    for (const bool wide : {false, true}) {
      entry.attrs.As<ops::Rounding>().f32_result = wide;
      Check(entry);
    }
  }
  void CheckInBf16(const ConvSizes& sizes) {
    for (const OpCase& entry : ConvCases(random_, "sweep", sizes)) CheckInBf16(entry);
  }

  // Channels come in multiples of `unit`.
  ConvSizes DrawSizes(int64_t groups, int64_t unit) {
    const int64_t channels = unit * Draw(1, 20);
    ConvSizes sizes{{Draw(1, 3), groups * channels},
                    {unit * groups * Draw(1, 35), channels},
                    DrawPair(1, 4),
                    DrawPair(0, 3),
                    DrawPair(1, 3),
                    groups};
    for (size_t axis = 0; axis < 2; ++axis) {
      sizes.w.push_back(Draw(1, 4));
      const int64_t least = (sizes.w.back() - 1) * sizes.dilations[axis] + 1 - 2 * sizes.pads[axis];
      sizes.x.push_back(std::max<int64_t>(least, 1) + Draw(0, 9));
    }
    return sizes;
  }

  void AddEpilogue(OpCase& entry, Array& y) {
    const int64_t terms = Draw(0, 3);
    const bool relu = Draw(0, 1) == 1;
    const Array bias = RandomArray(random_, {y.shape[1]});
    const Array residual = RandomArray(random_, y.shape, y.dtype);
    if (terms > 0) entry.inputs.push_back(bias);
    if (terms > 1) entry.inputs.push_back(residual);
    entry.attrs.As<ops::Epilogue>().relu = relu;
    ForEachIndex(y.shape, [&](const Shape& i) {
      const double sum = y[i] + (terms > 0 ? bias.values[i[1]] : 0) + (terms > 1 ? residual[i] : 0);
      y[i] = relu && sum < 0 ? 0 : sum;
    });
  }

  OpCase MatMulCase(int64_t rows, int64_t depth, int64_t columns, bool transpose_a, bool transpose_b) {
    return {.op = &ops::kMatMul,
            .attrs = ops::MatMulAttrs{{transpose_a, transpose_b}},
            .inputs = {RandomArray(random_, transpose_a ? Shape{depth, rows} : Shape{rows, depth}),
                       RandomArray(random_, transpose_b ? Shape{columns, depth} : Shape{depth, columns})}};
  }

 private:
  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(ConvSweep, AnyGeometry) {
  for (int i = 0; i < 150; ++i) Check(DrawSizes(i % 5 == 0 ? Draw(2, 3) : 1, 1));
}

TEST_F(ConvSweep, DepthwiseAndSmallGroups) {
  for (int i = 0; i < 40; ++i) {
    ConvSizes sizes = DrawSizes(1, 1);
    const bool depthwise = i % 2 == 0;
    sizes.groups = depthwise ? Draw(2, 90) : Draw(2, 3);
    sizes.w[0] = sizes.groups * (depthwise ? 1 : 8 * Draw(1, 4));
    sizes.w[1] = depthwise ? 1 : 4 * Draw(1, 4);
    sizes.x[1] = sizes.groups * sizes.w[1];
    Check(sizes);
  }
  for (const int64_t stride : {1, 2})
    Check({{2, 40, 19, 21}, {40, 1, 5, 5}, {stride, stride}, {2, 2}, {1, 1}, 40});
}

// Even numbers of channels are multiplied in pairs, and the others by oneDNN or in f32.
TEST_F(ConvSweep, AnyGeometryInBf16) {
  for (int i = 0; i < 30; ++i) CheckInBf16(DrawSizes(1, i % 5 == 0 ? 1 : 2));
}

TEST_F(ConvSweep, SeveralBlocksInBf16) {
  CheckInBf16(ConvSizes{{3, 44, 11, 9}, {70, 44, 3, 3}, {1, 1}, {1, 1}});
  CheckInBf16(ConvSizes{{1, 390, 23, 23}, {18, 390, 1, 1}, {1, 1}, {0, 0}});
  for (int i = 0; i < 4; ++i) {
    CheckInBf16(MatMulCase(14, 1102, 530, i / 2 == 1, i % 2 == 1));
    CheckInBf16(MatMulCase(2, 9300, 4, i / 2 == 1, i % 2 == 1));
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

TEST_F(ConvSweep, Depthwise) {
  for (int i = 0; i < 12; ++i) {
    const int64_t channels = Draw(2, 210);
    Check({{Draw(1, 2), channels, Draw(7, 9), Draw(7, 9)},
           {channels, 1, Draw(1, 4), Draw(1, 4)},
           DrawPair(1, 2),
           DrawPair(0, 4),
           DrawPair(1, 2),
           channels});
  }
}

// Every height of a tile, ragged ends, several threads, and several blocks of depth and of columns.
TEST_F(ConvSweep, WeightsAsTheyAreStored) {
  const Shape sizes[] = {{1, 203, 331}, {2, 64, 64},  {3, 77, 4200}, {5, 331, 203}, {8, 1030, 67},
                         {11, 96, 70},  {16, 65, 99}, {4, 9, 5},     {17, 530, 90}, {300, 35, 41}};
  for (const Shape& size : sizes) {
    for (const DType stored : {DType::kBF16, DType::kF16, DType::kF32}) {
      for (const bool transposed : {false, true}) {
        OpCase entry = MatMulCase(size[0], size[1], size[2], false, transposed);
        entry.attrs.As<ops::Rounding>().f32_result = true;
        entry.inputs[1].dtype = stored;
        for (double& value : entry.inputs[1].values) value = RoundTo(stored, value);
        Check(entry);
      }
    }
  }
}

// Their depths are none, or of one block of weights, or of several.
TEST_F(ConvSweep, MatrixProducts) {
  constexpr int64_t kDepths[] = {0, 5, 70, 1100};
  for (int i = 0; i < 32; ++i)
    Check(MatMulCase(Draw(1, 20), kDepths[i / 4 % 4], Draw(1, 150), i % 4 == 3, i % 3 == 0));
}

TEST(CpuTargetTest, PacksAlikeForAnyBatchAndThreads) {
  const auto packing = [](int64_t batch, int threads) {
    const KernelSpec spec{&ops::kMatMul,
                          ops::MatMulAttrs{{.b = true}},
                          {{DType::kF32, {batch, 700}}, {DType::kF32, {90, 700}}},
                          {{DType::kF32, {batch, 90}}}};
    return CreateCpuTarget(threads)->WeightPacking(spec);
  };
  ASSERT_TRUE(packing(1, 1).has_value());
  EXPECT_EQ(packing(1, 1), packing(500, 4));
}

TEST(CpuTargetTest, PacksPairsWhereItMultipliesThem) {
  const KernelSpec spec{&ops::kMatMul,
                        ops::MatMulAttrs{},
                        {{DType::kBF16, {40, 64}}, {DType::kBF16, {64, 32}}},
                        {{DType::kBF16, {40, 32}}}};
  const std::optional<Attrs> packing =
      cpu::CreateDeviceWith(cpu::sixteen_lanes::kVectorCode, 1, 1)->target().WeightPacking(spec);
  // A CPU with AMX leaves them to oneDNN.
  ASSERT_EQ(packing.has_value(), __builtin_cpu_supports("amx-bf16") == 0);
  if (packing) {
    EXPECT_EQ(*packing->shape(), Shape{64 * 32 / 2});
  }
}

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
