// How the back end uses cuDNN and cuBLASLt: tuning, epilogues and fused attention.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "core/base/half.h"
#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "job/cuda/loader.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/kernels/library_cases.h"
#include "test/kernels/run_case.h"
#include "test/tools/launch/variables.h"

namespace sluice::gpu_sim {
namespace {

namespace fs = std::filesystem;
using test::OpCase;
using testing::Contains;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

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

  absl::Status Prepare(const KernelSpec& spec) { return device_->Prepare(spec, *stream_).status(); }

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

  // What the log has said since the last call, from the given word on, in the lines that have it.
  std::vector<std::string> TakeLog(const std::string& word = "") const {
    std::vector<std::string> lines;
    std::ifstream file(folder_ / "log");
    for (std::string line; std::getline(file, line);) {
      if (const size_t at = line.find(word); at != std::string::npos) lines.push_back(line.substr(at));
    }
    fs::remove(folder_ / "log");
    return lines;
  }

 private:
  // The process remembers each folder's choices, so no two tests may share one.
  fs::path folder_ =
      fs::path(testing::TempDir()) / testing::UnitTest::GetInstance()->current_test_info()->name();
  ScopedVariables log_{Variables{{"SLUICE_CUDA_LOG", folder_ / "log"}}};
  std::optional<ScopedVariables> cache_;
};

KernelSpec Convolution() {
  const TensorType image{DType::kBF16, {16, 64, 56, 56}, Layout::ChannelsLast(4)};
  return {&ops::kConv,
          ops::ConvAttrs{.pads = {1, 1}},
          {image, {DType::kBF16, {64, 64, 3, 3}, Layout::ChannelsLast(4)}},
          {image}};
}

KernelSpec Product() {
  const TensorType matrix{DType::kBF16, {64, 64}};
  return {&ops::kMatMul, ops::MatMulAttrs{{.b = true}}, {matrix, matrix}, {matrix}};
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
      if (from_disk) UseCopyOfCache(std::string(spec.op->name));
      const Counts again = bench.Launch(spec);
      EXPECT_EQ(again.library_microseconds, kFastestMicroseconds);
      EXPECT_EQ(again.trials, 1);  // Which loads its code.
    }
  }
}

TEST_F(Libraries, CandidatesAreTimedOnDistinctRandomOperands) {
  std::vector<std::string> last;
  Bench bench({.watch_trial = [&](const std::vector<std::string_view>& inputs) {
    last.assign(inputs.begin(), inputs.end());
  }});
  KernelSpec spec = Product();
  spec.inputs[0].shape[0] = spec.outputs[0].shape[0] = 200;
  bench.Launch(spec);
  ASSERT_EQ(last.size(), 2);
  EXPECT_NE(last[0].substr(0, 64), last[1].substr(0, 64));
  for (const std::string& input : last) {
    std::vector<BFloat> values(input.size() / sizeof(BFloat));
    std::memcpy(values.data(), input.data(), input.size());
    std::set<float> distinct;
    for (const BFloat value : values) distinct.insert(Widen(value));
    EXPECT_GT(distinct.size(), 500);
    EXPECT_TRUE(
        std::ranges::all_of(values, [](BFloat x) { return Widen(x) != 0 && std::abs(Widen(x)) <= 1; }));
  }
}

TEST_F(Libraries, NoOneDisturbedSampleChangesTheChoice) {
  constexpr int kReadings = 3 * 4;  // Samples and algorithms.
  for (int disturbed = 0; disturbed < kReadings; ++disturbed) {
    UseCache(std::to_string(disturbed));
    int reading = 0;
    Bench bench({.arithmetic = false, .slowdown = [&] { return reading++ == disturbed ? 10 : 1; }});
    EXPECT_EQ(bench.Launch(Product()).library_microseconds, kFastestMicroseconds) << disturbed;
    EXPECT_EQ(reading, kReadings);
  }
}

TEST_F(Libraries, AChoiceMadeOnABusyGpuServesOnlyThisProcess) {
  double factor = 1;
  Bench bench({.arithmetic = false, .slowdown = [&] { return factor *= 1.5; }});
  EXPECT_EQ(bench.Launch(Product()).library_microseconds, kFirstMicroseconds);
  EXPECT_EQ(bench.Launch(Product()).trials, 1);
  EXPECT_FALSE(fs::exists(Cache("first") / "cuda-choices"));
}

// In f32, cuDNN's two heuristics both suggest its generic engine.
TEST_F(Libraries, EachKernelIsTimedOnceAndTheLogTellsOfAll) {
  KernelSpec spec = Convolution();
  spec.op = &ops::kConvGradWeight;
  std::swap(spec.inputs[1], spec.outputs[0]);
  for (TensorType* type : {&spec.inputs[0], &spec.inputs[1], &spec.outputs[0]}) type->dtype = DType::kF32;
  Bench({.arithmetic = false}).Launch(spec);
  const std::vector<std::string> log = TakeLog(ToString(spec));
  std::vector<std::string> tried;
  std::ranges::copy_if(log, std::back_inserter(tried),
                       [](const std::string& line) { return absl::StrContains(line, ": tries "); });
  EXPECT_EQ(std::set(tried.begin(), tried.end()).size(), tried.size());
  EXPECT_THAT(log, Contains(ContainsRegex(": refuses engine .* on tensor cores: it rounds f32 to TF32$")));
  EXPECT_THAT(log, Contains(ContainsRegex(": times engine .* us$")));
  EXPECT_THAT(log.back(), ContainsRegex(": takes engine .*: the fastest$"));
}

TEST_F(Libraries, ALogThatCannotBeWrittenIsRefused) {
  const ScopedVariables log(Variables{{"SLUICE_CUDA_LOG", Cache("no/such/folder")}});
  const Simulation simulation;
  EXPECT_THAT(LoadCudaPlugin().value()->create_device(0).status().message(),
              ContainsRegex("SLUICE_CUDA_LOG is .*no/such/folder.*No such file"));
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
  spec.attrs.As<ops::Epilogue>().gelu = true;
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
    spec.attrs.As<ops::Rounding>().repeatable = true;
    expect_first();
  }
}

TEST_F(Libraries, EpiloguesAreRightFusedOrNot) {
  for (const bool refuses : {true, false}) {
    UseCache(refuses ? "unfused" : "fused");
    Bench bench({.refuses_fusion = refuses});
    for (const OpCase& entry : test::LibraryEpilogueCases()) {
      bench.Check(entry);
      const bool fused = !refuses && !absl::StrContains(entry.name, "unfused") &&
                         (entry.op != &ops::kMatMul || !entry.attrs.As<ops::Epilogue>().relu);
      EXPECT_EQ(bench.Launch(entry).epilogues, fused ? 1 : 0) << entry;
      const std::vector<std::string> log = TakeLog();
      EXPECT_THAT(log.back(), ContainsRegex(fused ? "takes .*, with the epilogue" : "takes .*, unfused"))
          << entry;
      EXPECT_EQ(testing::Value(log, Contains(HasSubstr("refuses the epilogue: "))), !fused) << entry;
    }
  }
}

TEST_F(Libraries, ANanSurvivesAReluEpilogue) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});  // cuDNN compiles each candidate.
  Bench bench;
  ASSERT_EQ(test::NanEpilogueCases().size(), 7);
  for (const OpCase& entry : test::NanEpilogueCases()) bench.Check(entry);
  EXPECT_THAT(TakeLog("refuses"), Contains("refuses the epilogue: cuBLASLt's ReLU may turn a NaN into 0"));
}

TEST_F(Libraries, KernelsDoTheirNeighboursWork) {
  Bench bench;
  for (const OpCase& entry : test::NeighbourCases()) bench.Check(entry);
}

TEST_F(Libraries, ChainsThatAProductLeadsAreRightFusedOrNot) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});
  for (const bool refuses : {true, false}) {
    UseCache(refuses ? "unfused" : "fused");
    Bench bench({.refuses_fusion = refuses});
    for (const OpCase& entry : test::LedChainCases()) {
      bench.Check(entry);
      EXPECT_EQ(bench.Launch(entry).epilogues, refuses ? 0 : 1)
          << entry << testing::PrintToString(TakeLog("refuses"));
      TakeLog();
    }
  }
}

TEST_F(Libraries, AFusedKernelMustGiveTheResultsOfItsParts) {
  for (const char* disabled : {"", "tuning"}) {
    const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", disabled}});
    for (const bool botches : {false, true}) {
      UseCache(botches ? "wrong" : "right");
      Bench bench({.computes_trials = true, .botches_epilogues = botches});
      bench.Check(test::LedChainCases().front());
      const std::vector<std::string> log = TakeLog();
      EXPECT_EQ(testing::Value(log, Contains(ContainsRegex("with the epilogue: it gives .* in place of "))),
                botches)
          << disabled;
    }
  }
}

TEST_F(Libraries, CudnnCompilesAPlanOnce) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});
  Bench bench;
  const std::vector<OpCase> cases = test::LedChainCases();
  for (const bool first : {true, false}) {
    for (const OpCase& entry : {cases.front(), cases.back()}) {
      bench.Check(entry);
      EXPECT_EQ(TakeLog("has compiled").size(), first ? 1 : 0) << entry;
    }
  }
}

TEST_F(Libraries, CudnnSamplesOnlyIfItIsFasterAndGivesOurValues) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const OpCase entry{"sample",
                     &ops::kGridSample,
                     ops::GridSampleAttrs{{.align_corners = true}},
                     {test::RandomArray(random, {2, 3, 5, 4}),
                      test::RandomArray(random, {2, 80, 90, 2}, DType::kF32, -1.2, 1.2)}};
  const auto choice = [&](const char* cache, Options options) {
    UseCache(cache);
    options.computes_trials = true;
    Bench(std::move(options)).Check(entry);
    return TakeLog("takes").back();
  };
  EXPECT_THAT(choice("fast", {.sampler_microseconds = 1}), HasSubstr("cuDNN's sampler"));
  EXPECT_THAT(choice("slow", {}), HasSubstr("our kernel"));
  EXPECT_THAT(choice("other", {.sampled_at_nan = 0, .sampler_microseconds = 1}), HasSubstr("our kernel"));
  EXPECT_THAT(choice("wrong", {.botches_a_sample = true, .sampler_microseconds = 1}),
              HasSubstr("our kernel"));
}

TEST_F(Libraries, ABatchInPartsIsRight) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});
  Bench bench;
  for (const OpCase& entry : test::PartedConvCases()) {
    bench.Check(entry);
    EXPECT_EQ(bench.Launch(entry).convolutions, 3) << entry;
  }
}

TEST_F(Libraries, PatchesAreMultipliedAsAMatrix) {
  Bench bench;
  for (const OpCase& entry : test::PatchConvCases()) {
    bench.Check(entry);
    const Counts counts = bench.Launch(entry);
    EXPECT_EQ(counts.convolutions, 0) << entry;
    EXPECT_EQ(counts.tensor_core_products, 1) << entry;
  }
}

// The real cuDNN says which engines there are, and what workspace they need.
TEST_F(Libraries, OddChannelsAndHugeBatchesStayOnTensorCores) {
  struct Sizes {
    Shape x;
    int64_t channels;
    int64_t window;
    int64_t stride;
    int64_t launches = 1;
    int64_t groups = 1;
  };
  const Sizes all[] = {{{256, 3, 224, 224}, 768, 16, 16},  // ViT-B/16
                       {{64, 3, 224, 224}, 768, 32, 32},   // ViT-B/32
                       {{256, 3, 224, 224}, 64, 14, 14},      {{512, 1, 224, 224}, 16, 7, 4},
                       {{128, 8, 224, 224}, 3, 3, 1},         {{668, 64, 224, 224}, 64, 1, 1},
                       {{669, 64, 224, 224}, 64, 1, 1, 2},    {{5400, 3, 224, 224}, 8, 3, 2, 2},
                       {{256, 12, 224, 224}, 24, 3, 1, 1, 4}, {{256, 128, 56, 56}, 128, 3, 1, 1, 32}};
  Bench bench({.arithmetic = false});
  for (const Sizes& sizes : all) {
    const auto images = [](const Shape& shape, DType dtype = DType::kBF16) {
      return TensorType{dtype, shape, Layout::ChannelsLast(4)};
    };
    const int64_t side = (sizes.x[2] - sizes.window) / sizes.stride + 1;
    const TensorType x = images(sizes.x);
    const TensorType w = images({sizes.channels, sizes.x[1] / sizes.groups, sizes.window, sizes.window});
    const TensorType y = images({sizes.x[0], sizes.channels, side, side});
    const ops::ConvAttrs attrs{.strides = Shape(2, sizes.stride), .groups = sizes.groups};
    for (const KernelSpec& spec :
         {KernelSpec{&ops::kConv, attrs, {x, w}, {y}}, KernelSpec{&ops::kConvGradInput, attrs, {y, w}, {x}},
          KernelSpec{&ops::kConvGradWeight, attrs, {x, y}, {images(w.shape, DType::kF32)}}}) {
      EXPECT_EQ(bench.Launch(spec).tensor_core_products, sizes.launches)
          << ToString(spec) << testing::PrintToString(TakeLog("refuses"));
      TakeLog();
    }
  }
}

TEST_F(Libraries, OurGradientServesWhereCudnnsWouldBeNan) {
  Bench bench;
  for (const OpCase& entry : test::LowScoreCases()) {
    const bool declined = absl::StrContains(entry.name, "declined");
    EXPECT_EQ(bench.Check(entry).fused_attentions == 0, declined) << entry;
    EXPECT_THAT(TakeLog("takes "),
                ElementsAre(ContainsRegex(declined ? "^takes our kernel: .* may be NaN" : "^takes eng[0-9]")))
        << entry;
  }
}

std::vector<OpCase> FusibleAttentions() {
  std::vector<OpCase> cases = test::OpTable();
  std::erase_if(cases, [](const OpCase& entry) { return !absl::StrContains(entry.name, "fusible"); });
  EXPECT_EQ(cases.size(), 16);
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

// The forward pass and the gradient, of [B,H,T,D] queries and as many keys.
std::vector<KernelSpec> SelfAttention(const Shape& shape, int64_t key_heads, DType dtype,
                                      const ops::AttentionAttrs& attrs) {
  const TensorType q{dtype, shape, Layout({0, 2, 1, 3})};
  const TensorType k{dtype, {shape[0], key_heads, shape[2], shape[3]}, q.layout};
  const TensorType sums{DType::kF32, {shape[0], shape[1], shape[2]}};
  std::vector<KernelSpec> specs{{&ops::kAttention, attrs, {q, k, k}, {q, sums}},
                                {&ops::kAttentionGrad, attrs, {q, k, k, q, sums, q}, {q, k, k}}};
  for (KernelSpec& spec : specs) {
    if (attrs.segments) spec.inputs.insert(spec.inputs.end(), 2, {DType::kI64, {shape[0], shape[2]}});
    if (attrs.offsets) spec.inputs.push_back({DType::kI64, {shape[0]}});
  }
  return specs;
}

TEST_F(Libraries, BothPassesOfDropoutAreOursIfEitherMustBe) {
  const ops::AttentionAttrs local{.dropout = 0.1, .local_draws = true};
  ops::AttentionAttrs repeatable = local;
  repeatable.rounding.repeatable = true;
  const auto expect_ours = [&](int architecture, int64_t length, const ops::AttentionAttrs& attrs,
                               const std::string& reason) {
    Bench bench({.architecture = architecture, .arithmetic = false});
    for (const KernelSpec& spec : SelfAttention({1, 2, length, 8}, 2, DType::kBF16, attrs))
      EXPECT_EQ(bench.Prepare(spec), absl::OkStatus());
    EXPECT_THAT(TakeLog("takes our kernel"), ElementsAre(HasSubstr(reason), HasSubstr(reason)));
  };
  expect_ours(90, 128, {.dropout = 0.1}, "must not depend on the rank's share");
  expect_ours(90, 128, {.dropout = 1, .local_draws = true}, "drops everything");
  expect_ours(90, 192, local, "half a tile");
  expect_ours(90, 32768, repeatable, "over 1 GiB");
  expect_ours(100, 128, local, "another mask");
}

TEST_F(Libraries, DropoutIsAnErrorIfCudnnRefusesIt) {
  Bench bench({.refuses_fusion = true});
  for (const KernelSpec& spec :
       SelfAttention({1, 2, 8, 8}, 2, DType::kBF16, {.dropout = 0.1, .local_draws = true}))
    EXPECT_THAT(bench.Prepare(spec).message(), HasSubstr("set SLUICE_CUDA_DISABLE=fused_attention"));
}

#ifndef __SANITIZE_ADDRESS__
// The real cuDNN compiles each, within its workspace.
TEST_F(Libraries, CudnnHasPlansForTheAttentionOfRealModels) {
  const struct {
    Shape shape;
    int64_t key_heads;
    DType dtype;
    ops::AttentionAttrs attrs;
  } models[] = {// GPT-2 124M, ViT-B/16 and BERT.
                {{8, 12, 1024, 64}, 12, DType::kBF16, {.causal = true}},
                {{8, 12, 1024, 64}, 12, DType::kBF16, {.causal = true, .dropout = 0.1, .local_draws = true}},
                {{64, 12, 197, 64}, 12, DType::kF16, {}},
                {{32, 12, 128, 64}, 12, DType::kF16, {.dropout = 0.1, .segments = true, .local_draws = true}},
                // Mistral 7B on packed documents, and Llama 3 8B on a prompt.
                {{1, 32, 8192, 128}, 8, DType::kBF16, {.causal = true, .window = 4096, .segments = true}},
                {{2, 32, 333, 128}, 8, DType::kBF16, {.causal = true, .offsets = true}}};
  Bench bench({.arithmetic = false});
  for (const auto& [shape, key_heads, dtype, attrs] : models) {
    std::vector<KernelSpec> specs = SelfAttention(shape, key_heads, dtype, attrs);
    if (!attrs.window && !attrs.offsets)
      specs.emplace_back(KernelSpec(specs[1])).attrs.As<ops::Rounding>().repeatable = true;
    for (const KernelSpec& spec : specs) EXPECT_EQ(bench.Launch(spec).fused_attentions, 1) << ToString(spec);
  }
}
#endif

}  // namespace
}  // namespace sluice::gpu_sim
