// How the back end uses cuDNN and cuBLASLt: tuning, epilogues and fused attention.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "job/cuda/loader.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/kernels/run_case.h"
#include "test/tools/launch/variables.h"

namespace sluice::gpu_sim {
namespace {

namespace fs = std::filesystem;
using test::OpCase;

// One simulated GPU, with a stream.
class Bench {
 public:
  explicit Bench(Options options = {}) : simulation_(std::move(options)) {}
  ~Bench() { ExpectNoFaults(simulation_); }

  // The counts include trial runs.
  Counts Check(const OpCase& entry) {
    simulation_.TakeCounts();
    EXPECT_EQ(test::RunCase(*device_, entry, entry.Expected(), stream_.get()), absl::OkStatus()) << entry;
    return simulation_.TakeCounts();
  }

  // The counts of one launch, with the trials of its preparation.
  Counts Launch(const KernelSpec& spec) {
    simulation_.TakeCounts();
    const auto kernel = device_->Prepare(spec, *stream_).value();
    const int64_t trials = simulation_.TakeCounts().trials;
    std::vector<Memory> memory;
    const auto allocate = [&](int64_t bytes) {
      return memory.emplace_back(device_->Allocate(bytes, MemoryKind::kDevice).value()).get();
    };
    const auto place = [&](const std::vector<TensorType>& types) {
      std::vector<void*> addresses(types.size());
      for (size_t i = 0; i < types.size(); ++i) addresses[i] = allocate(types[i].bytes());
      return addresses;
    };
    EXPECT_EQ(kernel->Launch(*stream_, {place(spec.inputs), place(spec.outputs),
                                        allocate(device_->target().WorkspaceBytes(spec))}),
              absl::OkStatus());
    Counts counts = simulation_.TakeCounts();
    counts.trials = trials;
    return counts;
  }
  Counts Launch(const OpCase& entry) { return Launch(test::SpecOf(entry, device_->target()).value()); }

 private:
  Simulation simulation_;
  std::unique_ptr<Device> device_ = LoadCudaPlugin().value()->create_device(0).value();
  std::unique_ptr<Stream> stream_ = device_->CreateStream().value();
};

// Each test has a cache of its own.
class Libraries : public testing::Test {
 protected:
  Libraries() {
    fs::remove_all(folder_);
    fs::create_directories(folder_);
    UseCache("first");
  }
  ~Libraries() override { fs::remove_all(folder_); }

  fs::path Cache(const std::string& name) const { return folder_ / name; }
  void UseCache(const std::string& name) { cache_.emplace(Variables{{"SLUICE_CACHE", Cache(name)}}); }
  // As a new process would find it.
  void UseCopyOfCache(const std::string& name) {
    fs::copy(Cache("first"), Cache(name), fs::copy_options::recursive);
    UseCache(name);
  }

 private:
  // The process remembers each folder's choices, so no two tests may share one.
  fs::path folder_ =
      fs::path(testing::TempDir()) / testing::UnitTest::GetInstance()->current_test_info()->name();
  std::optional<ScopedVariables> cache_;
};

KernelSpec Convolution() {
  const TensorType image{DType::kBF16, {16, 64, 56, 56}, Layout::ChannelsLast(4)};
  return {"conv",
          {{"strides", Shape{1, 1}}, {"pads", Shape{1, 1}}, {"dilations", Shape{1, 1}}, {"groups", 1}},
          {image, {DType::kBF16, {64, 64, 3, 3}, Layout::ChannelsLast(4)}},
          {image}};
}

KernelSpec Product() {
  const TensorType matrix{DType::kBF16, {64, 64}};
  return {"matmul", {{"transpose_a", 0}, {"transpose_b", 1}}, {matrix, matrix}, {matrix}};
}

// The simulated times of a plain product on tensor cores.
constexpr int64_t kFirstMicroseconds = 38;
constexpr int64_t kFastestMicroseconds = 20;

TEST_F(Libraries, TheFastestIsTakenAndTimedOnlyOnce) {
  Bench bench({.arithmetic = false});
  for (const KernelSpec& spec : {Convolution(), Product()}) {
    UseCache("first");
    const Counts tuned = bench.Launch(spec);
    EXPECT_EQ(tuned.library_microseconds, kFastestMicroseconds);
    EXPECT_GE(tuned.trials, 8);
    for (const bool from_disk : {false, true}) {
      if (from_disk) UseCopyOfCache(spec.op);
      const Counts again = bench.Launch(spec);
      EXPECT_EQ(again.library_microseconds, kFastestMicroseconds);
      EXPECT_EQ(again.trials, 1);  // Which loads its code.
    }
  }
}

TEST_F(Libraries, AChoiceIsKeptInMemoryIfTheCacheCannotBeWritten) {
  std::ofstream(Cache("first")) << "not a folder";
  Bench bench({.arithmetic = false});
  EXPECT_GT(bench.Launch(Product()).trials, 1);
  EXPECT_EQ(bench.Launch(Product()).trials, 1);
}

TEST_F(Libraries, ADamagedChoiceIsMadeAgain) {
  Bench bench({.arithmetic = false});
  bench.Launch(Convolution());
  UseCopyOfCache("damaged");
  for (const fs::path& entry : fs::directory_iterator(Cache("damaged") / "cuda-choices"))
    fs::resize_file(entry, fs::file_size(entry) - 1);
  const Counts counts = bench.Launch(Convolution());
  EXPECT_GT(counts.trials, 1);
  EXPECT_EQ(counts.library_microseconds, kFastestMicroseconds);
}

TEST_F(Libraries, AChoiceThatTheLibraryNoLongerOffersIsMadeAgain) {
  KernelSpec spec = Product();
  spec.attrs.Set("relu", 1);
  EXPECT_EQ(Bench({.arithmetic = false}).Launch(spec).epilogues, 1);
  EXPECT_EQ(Bench({.refuses_fusion = true, .arithmetic = false}).Launch(spec).epilogues, 0);
}

TEST_F(Libraries, WhatMustRepeatOrIsNotTunedTakesTheFirstWhateverIsCached) {
  Bench bench({.arithmetic = false});
  for (KernelSpec spec : {Convolution(), Product()}) {
    const auto expect_first = [&] {
      const Counts counts = bench.Launch(spec);
      EXPECT_EQ(counts.library_microseconds, kFirstMicroseconds);
      EXPECT_EQ(counts.trials, 1);
    };
    bench.Launch(spec);
    {
      const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});
      expect_first();
    }
    spec.attrs.Set("repeatable", 1);
    expect_first();
  }
}

TEST_F(Libraries, EpiloguesAreRightFusedOrNot) {
  for (const bool refuses : {true, false}) {
    UseCache(refuses ? "unfused" : "fused");
    Bench bench({.refuses_fusion = refuses});
    for (const OpCase& entry : test::LibraryEpilogueCases()) {
      bench.Check(entry);
      EXPECT_EQ(bench.Launch(entry).epilogues, refuses || absl::StrContains(entry.name, "unfused") ? 0 : 1)
          << entry;
    }
  }
}

std::vector<OpCase> FusibleAttentions() {
  std::vector<OpCase> cases = test::OpTable();
  std::erase_if(cases, [](const OpCase& entry) { return !absl::StrContains(entry.name, "fusible"); });
  EXPECT_EQ(cases.size(), 6);
  return cases;
}

TEST_F(Libraries, CudnnTakesTheTablesFusibleAttentions) {
  Bench bench;
  for (const OpCase& entry : FusibleAttentions()) EXPECT_GT(bench.Check(entry).fused_attentions, 1) << entry;
}

TEST_F(Libraries, OurAttentionServesIfCudnnRefusesOrIsSwitchedOff) {
  for (const bool refuses : {true, false}) {
    const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", refuses ? "" : "fused_attention"}});
    Bench bench({.refuses_fusion = refuses});
    for (const OpCase& entry : FusibleAttentions()) {
      if (entry.large) continue;
      EXPECT_EQ(bench.Check(entry).fused_attentions, 0) << entry;
    }
  }
}

#ifndef __SANITIZE_ADDRESS__
// The real cuDNN compiles each, within its workspace.
TEST_F(Libraries, CudnnHasPlansForTheAttentionOfGpt2AndVit) {
  Bench bench({.arithmetic = false});
  for (const bool gpt2 : {true, false}) {
    const Shape shape = gpt2 ? Shape{8, 12, 1024, 64} : Shape{64, 12, 197, 64};
    const TensorType x{gpt2 ? DType::kBF16 : DType::kF16, shape, Layout({0, 2, 1, 3})};
    const TensorType sums{DType::kF32, {shape[0], shape[1], shape[2]}};
    const Attrs attrs{{"scale", 0.125}, {"causal", int64_t{gpt2}}, {"dropout", 0.0}};
    for (const KernelSpec& spec :
         {KernelSpec{"attention", attrs, {x, x, x}, {x, sums}},
          KernelSpec{"attention_grad", attrs, {x, x, x, x, sums, x}, {x, x, x}},
          KernelSpec{"attention_grad", attrs.With("repeatable", 1), {x, x, x, x, sums, x}, {x, x, x}}}) {
      EXPECT_EQ(bench.Launch(spec).fused_attentions, 1) << ToString(spec);
    }
  }
}
#endif

}  // namespace
}  // namespace sluice::gpu_sim
