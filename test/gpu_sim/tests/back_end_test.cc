// The CUDA back end by itself, on simulated GPUs.
#include <gtest/gtest.h>
#include <nvrtc.h>

#include "core/base/status.h"
#include "core/ops/ops.h"
#include "job/cuda/loader.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/kernels/library_cases.h"
#include "test/kernels/run_case.h"

namespace sluice::gpu_sim {
namespace {

TEST(SimulatedKernels, PassTheOpTable) {
  const Simulation simulation({.seed = 1});
  const auto device = Plugin().create_device(0).value();
  // One for all, since each access is checked against every stream that there has been.
  const auto stream = device->CreateStream().value();
  for (const test::OpCase& entry : test::CudaOpTable())
    EXPECT_EQ(test::RunCase(*device, entry, entry.Expected(), stream.get()), absl::OkStatus()) << entry;
  for (const test::OpCase& entry : test::StemConvCases())
    EXPECT_EQ(test::RunCase(*device, entry, entry.Expected(), stream.get()), absl::OkStatus()) << entry;
  EXPECT_EQ(test::CheckLocalDraws(*device, *stream), absl::OkStatus());
  // Again with single elements, which some kernels take only when told to.
  setenv("SLUICE_CUDA_DISABLE", "wide_access", /*replace=*/1);
  for (const test::OpCase& entry : test::CudaOpTable()) {
    if (entry.large || entry.op->flops != nullptr) continue;
    // Each would be compiled once more.
    if (entry.op == &ops::kElementwise && !entry.name.starts_with("elementwise_packed")) continue;
    EXPECT_EQ(test::RunCase(*device, entry, entry.Expected(), stream.get()), absl::OkStatus()) << entry;
  }
  unsetenv("SLUICE_CUDA_DISABLE");
  ExpectNoFaults(simulation);
  EXPECT_EQ(simulation.KernelsNeverLaunched(), std::vector<std::string>())
      << "the op table needs cases for these";
}

// Larger than any in the table: the grid stops growing, and each thread takes more rows.
TEST(SimulatedKernels, SumMoreThanFillsAGpu) {
  const Simulation simulation;
  const auto device = Plugin().create_device(0).value();
  for (const Shape& shape : {Shape{700001}, Shape{1203, 601}}) {
    std::mt19937 random(shape[0]);
    const test::OpCase sum{"sum",
                           &ops::kReduceSum,
                           ops::ReduceAttrs{{0}},
                           {test::RandomArray(random, shape, DType::kI64, -99, 99)}};
    EXPECT_EQ(test::RunCase(*device, sum), absl::OkStatus());
  }
  ExpectNoFaults(simulation);
}

// These are too large to run, so this shows only that they compile and have legal grids.
TEST(SimulatedKernels, TakeMoreThanFourBillionElements) {
  const Simulation simulation({.arithmetic = false});
  const auto device = Plugin().create_device(0).value();
  const auto stream = device->CreateStream().value();
  ExprBuilder builder;
  const Expr sum = builder.Finish({builder.Input(0, DType::kF32) + builder.Input(1, DType::kF32)});
  const TensorType whole{DType::kF32, {1 << 20, 4100}};
  const TensorType row{DType::kF32, {1, 4100}};
  for (const KernelSpec& spec :
       {KernelSpec{&ops::kElementwise, ops::ElementwiseAttrs{sum}, {whole, row}, {whole}},
        KernelSpec{&ops::kReduceSum, ops::ReduceAttrs{{0}}, {whole}, {row}}}) {
    const Memory memory = device->Allocate(whole.bytes(), MemoryKind::kDevice).value();
    const std::vector<void*> inputs(spec.inputs.size(), memory.get());
    const auto kernel = device->Prepare(spec, *stream).value();
    EXPECT_EQ(kernel->Launch(*stream, {inputs, {inputs.data(), 1}, memory.get()}), absl::OkStatus());
  }
  ExpectNoFaults(simulation);
}

#ifndef __SANITIZE_ADDRESS__
TEST(SimulatedKernels, AreGeneratedForBlackwellWithoutSpills) {
  for (const int architecture : {100, 120}) {
    const Simulation simulation({.architecture = architecture, .arithmetic = false});
    const auto device = Plugin().create_device(0).value();
    const auto stream = device->CreateStream().value();
    for (const test::OpCase& entry : test::CudaOpTable()) {
      if (!entry.op->name.starts_with("elementwise")) continue;
      const KernelSpec spec = test::SpecOf(entry, device->target()).value();
      if (spec.outputs[0].size() == 0) continue;
      EXPECT_EQ(device->Prepare(spec, *stream).status(), absl::OkStatus())
          << entry << ", sm_" << architecture;
    }
  }
}

TEST(SimulatedKernels, MayNotUseLocalMemory) {
  for (const bool on_stack : {false, true}) {
    const std::string source =
        absl::StrCat("__global__ void Permute(int* x) { ", on_stack ? "" : "__shared__ ",
                     "int a[999]; for (int i = 0; i < 999; ++i) a[x[i]] = i; *x = a[*x]; }");
    nvrtcProgram program = nullptr;
    ASSERT_EQ(nvrtcCreateProgram(&program, source.c_str(), "permute.cu", 0, nullptr, nullptr), NVRTC_SUCCESS);
    const char* const option = "--gpu-architecture=sm_90";
    EXPECT_EQ(nvrtcCompileProgram(program, 1, &option), on_stack ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS);
    nvrtcDestroyProgram(&program);
  }
}
#else
// The slice ends one element past its input, well inside the allocation.
TEST(SimulatedKernelsDeathTest, MayNotReadBesideAnOperand) {
  const Simulation simulation;
  const auto device = Plugin().create_device(0).value();
  const auto stream = device->CreateStream().value();
  const TensorType type{DType::kF32, {5}};
  const auto kernel = device->Prepare({&ops::kSlice, ops::BoxAttrs{{1}}, {type}, {type}}, *stream).value();
  const Memory memory = device->Allocate(2 * kBufferAlignment, MemoryKind::kDevice).value();
  void* const input = memory.get();
  void* const output = static_cast<char*>(input) + kBufferAlignment;
  const auto run = [&] {
    kernel->Launch(*stream, {{&input, 1}, {&output, 1}}).IgnoreError();
    stream->Synchronize().IgnoreError();
  };
  EXPECT_DEATH(run(), "AddressSanitizer: use-after-poison");
}
#endif

TEST(SimulatedDevice, RefusesWhatTheMachineLacks) {
  const Simulation simulation({.gpus = 2, .arithmetic = false});
  EXPECT_EQ(Plugin().create_device(2).status(), Invalid("there is no GPU 2: 2 are visible"));
  const auto device = Plugin().create_device(1).value();
  EXPECT_EQ(
      device->Allocate(int64_t{81} << 30, MemoryKind::kDevice).status(),
      absl::ResourceExhaustedError("allocating 81.0 GiB on cuda (simulated H100, GPU 1): out of memory"));
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
