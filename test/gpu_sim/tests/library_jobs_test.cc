// What whole jobs ask of cuDNN and cuBLASLt.
#include <cmath>
#include <mutex>

#include "absl/strings/match.h"
#include "core/ops/ops.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/gpu_sim/tests/resnet_run.h"
#include "test/job/parallel/jobs.h"
#include "test/tools/launch/variables.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

// The kernels that a simulation's devices prepare.
class Census {
 public:
  Options Watching(Options options) {
    options.wrap_device = [this](std::unique_ptr<Device> real) {
      return std::make_unique<Watcher>(std::move(real), *this);
    };
    return options;
  }

  const std::vector<KernelSpec>& specs() const { return specs_; }
  // Of those whose text has all these parts.
  int64_t Count(const std::vector<std::string_view>& parts) const {
    return std::ranges::count_if(specs_, [&](const KernelSpec& spec) {
      const std::string text = ToString(spec);
      return std::ranges::all_of(parts, [&](std::string_view part) { return absl::StrContains(text, part); });
    });
  }

 private:
  class Watcher final : public ForwardingDevice {
   public:
    Watcher(std::unique_ptr<Device> real, Census& census)
        : ForwardingDevice(std::move(real)), census_(census) {}

    absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
      {
        const std::lock_guard lock(census_.mutex_);
        census_.specs_.push_back(spec);
      }
      return ForwardingDevice::Prepare(spec, stream);
    }

   private:
    Census& census_;
  };

  std::mutex mutex_;
  std::vector<KernelSpec> specs_;
};

test::Example Gpt2OnGpus(const models::Gpt2Options& options, int64_t batch, Precision precision) {
  test::Example example = test::Gpt2Example(options, batch);
  example.job.Device(DeviceKind::kCuda).MixedPrecision(precision);
  return example;
}

constexpr models::Gpt2Options kTinyGpt2{.layers = 1, .heads = 2, .width = 16, .context = 5, .vocab = 11};

// The 2-norm of the difference between two runs' changes of a weight, over that of the second's. The worst.
double WorstUpdateError(const Tensors& start, const Tensors& actual, const Tensors& expected) {
  double worst = 0;
  for (const auto& [name, first] : start) {
    double error = 0;
    double change = 0;
    for (int64_t i = 0; i < first.size(); ++i) {
      error += std::pow(actual.at(name).At(i) - expected.at(name).At(i), 2);
      change += std::pow(expected.at(name).At(i) - first.At(i), 2);
    }
    if (std::isnan(error)) return error;
    worst = std::max(worst, std::sqrt(error / change));
  }
  return worst;
}

TEST(LibraryJobs, Gpt2WithEpiloguesAndFusedAttentionFollowsTheCpu) {
  const test::Example exact = test::Gpt2Example(kTinyGpt2, 4);
  const Tensors start = Must(Must(exact.job.Compile()).Weights());
  const Tensors expected = test::Train(exact, {});
  test::Example narrow = exact;
  narrow.job.MixedPrecision(Precision::kBf16);
  const double cpu_error = WorstUpdateError(start, test::Train(narrow, {}), expected);

  for (const Parallel& parallel :
       {Parallel{}, Parallel{.tensor = 2, .micro_batches = 2, .recompute = true}}) {
    Census census;
    Simulation simulation(census.Watching({.gpus = 2, .seed = 1}));
    test::OnRanks(2, [&](const Cluster& cluster) {
      const Tensors actual = test::Train(Gpt2OnGpus(kTinyGpt2, 4, Precision::kBf16), parallel, cluster);
      EXPECT_LT(WorstUpdateError(start, actual, expected), 2 * cpu_error);
    });
    ExpectNoFaults(simulation);
    EXPECT_GT(simulation.TakeCounts().fused_attentions, 0);
    EXPECT_GT(census.Count({"keeps_sum"}), 0);
    EXPECT_GT(census.Count({"sums=1"}), 0);
    // Each tensor rank has all of a row-parallel layer's bias, but a product of its own.
    const auto sums_whole_bias = [](const KernelSpec& spec) {
      return spec.op == &ops::kMatMul && spec.attrs.As<ops::Epilogue>().sums &&
             spec.outputs[1].size() == kTinyGpt2.width;
    };
    EXPECT_EQ(std::ranges::any_of(census.specs(), sums_whole_bias), !parallel.tensor.has_value());
  }
}

// Their batches are just large enough for chains.
TEST(LibraryJobs, ProductsThatLeadChainsFollowTheCpu) {
  const ScopedVariables all(Variables{{"SLUICE_TEST_FUSE_ALL", "1"}, {"SLUICE_CUDA_DISABLE", "tuning"}});
  for (test::Example example : {test::ResNetExample(57, 8), test::Gpt2Example(kTinyGpt2, 52)}) {
    const Tensors start = Must(Must(example.job.Compile()).Weights());
    const Tensors expected = test::Train(example, {});
    example.job.MixedPrecision(Precision::kBf16);
    const double cpu_error = WorstUpdateError(start, test::Train(example, {}), expected);
    Census census;
    const Simulation simulation(census.Watching({}));
    example.job.Device(DeviceKind::kCuda);
    EXPECT_LT(WorstUpdateError(start, test::Train(example, {}), expected), 2 * cpu_error);
    EXPECT_GT(census.Count({"chain(", "conv"}) + census.Count({"chain(", "matmul"}), 0);
    ExpectNoFaults(simulation);
  }
}

TEST(LibraryJobs, CudnnsDropoutGivesTheSameBitsWithGraphsAndWithRecomputation) {
  models::Gpt2Options options = kTinyGpt2;
  options.dropout = 0.3;
  const auto train = [&](bool recompute, const char* off) {
    const ScopedVariables disabled(Variables{{"SLUICE_CUDA_DISABLE", off}});
    Census census;
    Simulation simulation(census.Watching({}));
    test::Example example = Gpt2OnGpus(options, 4, Precision::kBf16);
    example.job.Deterministic(true);
    Tensors weights = test::Train(example, {.micro_batches = 2, .recompute = recompute});
    ExpectNoFaults(simulation);
    EXPECT_GT(simulation.TakeCounts().fused_attentions, 0);
    EXPECT_EQ(census.Count({"attention", "dropout"}), 4);  // Both passes of each micro-batch.
    EXPECT_EQ(census.Count({"attention", "local_draws"}), 4);
    return weights;
  };
  EXPECT_TRUE(test::Near(train(true, ""), train(false, "graphs"), 0));
}

// Its products seem so slow that even a tiny one is worth padding.
class SlowProducts final : public ForwardingDevice, Target {
 public:
  explicit SlowProducts(std::unique_ptr<Device> real) : ForwardingDevice(std::move(real)) {
    properties_.rates.half_flops_per_second = 1;
  }

  const Target& target() const override { return *this; }
  const Properties& properties() const override { return properties_; }
  bool HasKernel(const KernelSpec& spec) const override { return real_.HasKernel(spec); }
  int64_t WorkspaceBytes(const KernelSpec& spec) const override { return real_.WorkspaceBytes(spec); }

 private:
  const Target& real_ = ForwardingDevice::target();
  Properties properties_ = real_.properties();
};

TEST(LibraryJobs, Gpt2WithPaddedLogitsAndAbsorbedNeighboursFollowsTheCpu) {
  for (const Precision precision : {Precision::kBf16, Precision::kF16}) {
    test::Example example = test::Gpt2Example(kTinyGpt2, 4);
    const Tensors start = Must(Must(example.job.Compile()).Weights());
    const Tensors expected = test::Train(example, {});
    example.job.MixedPrecision(precision);
    const double cpu_error = WorstUpdateError(start, test::Train(example, {}), expected);

    Census census;
    Options options = census.Watching({});
    options.wrap_device = [watch = options.wrap_device](std::unique_ptr<Device> real) {
      return std::make_unique<SlowProducts>(watch(std::move(real)));
    };
    Simulation simulation(options);
    const Tensors actual = test::Train(Gpt2OnGpus(kTinyGpt2, 4, precision), {});
    EXPECT_LT(WorstUpdateError(start, actual, expected), 2 * cpu_error);
    ExpectNoFaults(simulation);
    EXPECT_EQ(census.Count({"class_sums", "padding=5"}), 2);
    EXPECT_EQ(census.Count({"attention", "stacked"}), 2);
    EXPECT_GT(census.Count({"row_norm", "narrow="}), 0);
  }
}

TEST(LibraryJobs, Gpt2WithItsHeadInPiecesFollowsTheCpu) {
  models::Gpt2Options wordy = kTinyGpt2;
  wordy.vocab = 1027;
  for (const auto& [precision, ranks] : {std::pair{Precision::kF16, 1}, {Precision::kBf16, 2}}) {
    test::Example example = test::Gpt2Example(wordy, 4);
    example.job.DisablePass("heads");
    const Tensors start = Must(Must(example.job.Compile()).Weights());
    const Tensors expected = test::Train(example, {});
    example.job.MixedPrecision(precision);
    const double cpu_error = WorstUpdateError(start, test::Train(example, {}), expected);

    Census census;
    Options options = census.Watching({.gpus = ranks, .seed = 1});
    options.wrap_device = [watch = options.wrap_device](std::unique_ptr<Device> real) {
      return std::make_unique<SlowProducts>(watch(std::move(real)));
    };
    Simulation simulation(options);
    test::OnRanks(ranks, [&](const Cluster& cluster) {
      const Tensors actual =
          test::Train(Gpt2OnGpus(wordy, 4, precision), {.tensor = cluster.size()}, cluster);
      EXPECT_LT(WorstUpdateError(start, actual, expected), 2 * cpu_error);
    });
    ExpectNoFaults(simulation);
    // Ranks that share the classes each make their logits twice.
    EXPECT_EQ(census.Count({"head(", "padding="}), ranks == 1 ? 1 : 4);
  }
}

Counts CountStep(const JobBuilder& job, const Tensors& inputs, Census& census) {
  Simulation simulation(census.Watching({.arithmetic = false}));
  {
    Program program = Must(job.Compile());
    simulation.TakeCounts();
    Must(program.Step(inputs));
    Must(program.Wait());
  }
  ExpectNoFaults(simulation);
  return simulation.TakeCounts();
}

// Of a block of GPT-2 124M, with the real vocabulary.
Counts StepOfGpt2(Census& census) {
  const test::Example example = Gpt2OnGpus({.layers = 1}, 8, Precision::kBf16);
  return CountStep(example.job, example.inputs, census);
}

TEST(LibraryJobs, EachLinearLayerOfGpt2HasEpiloguesAndAllRowsAreAligned) {
  Census census;
  const Counts counts = StepOfGpt2(census);
  EXPECT_EQ(counts.tensor_core_products, 3 * (4 + 2));  // The head has two pieces.
  EXPECT_EQ(counts.epilogues, 2 * 4 + 1);  // Forward, in the weight's gradient, and GELU's gradient.
  EXPECT_EQ(counts.fused_attentions, 2);
  EXPECT_EQ(census.Count({"matmul(", "gelu", "keeps_sum"}), 1);
  EXPECT_EQ(census.Count({"matmul(", "apart", "f32_result"}), 2);
  EXPECT_EQ(census.Count({"head(", "50264", "padding=7"}), 1);
  EXPECT_EQ(census.Count({"head("}), 1);
}

TEST(LibraryJobs, ABlockOfQwenIsOnTensorCoresAndCudnnTakesItsChains) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "tuning"}});  // cuDNN compiles each candidate.
  const Model qwen = [](const Scope& scope, const Inputs& in) -> Outputs {
    const models::LlamaOptions sizes{.layers = 1,
                                     .heads = 14,
                                     .kv_heads = 2,
                                     .width = 896,
                                     .mlp_width = 4864,
                                     .vocab = 151936,
                                     .tied = true,
                                     .qkv_bias = true};
    return {{"loss", CrossEntropy(models::Llama(scope, in["x"], sizes), in["x"])}};
  };
  const Tensor tokens(DType::kI64, {16, 1024});
  Census census;
  JobBuilder job(qwen);
  job.Input("x", tokens.shape(), DType::kI64).Minimize("loss", Sgd{.lr = 0.1});
  job.MixedPrecision(Precision::kBf16).Device(DeviceKind::kCuda);
  const Counts counts = CountStep(job, {{"x", tokens}}, census);
  EXPECT_EQ(counts.tensor_core_products, 3 * (7 + 8));  // The head has eight pieces.
  // Three biases and their gradients, two residuals, and SwiGLU and its gradient.
  EXPECT_EQ(counts.epilogues, 2 * 3 + 2 + 2);
  EXPECT_EQ(census.Count({"chain(", "matmul[", "logistic"}), 2);
  EXPECT_EQ(counts.fused_attentions, 2);
}

TEST(LibraryJobs, SwitchesTurnEpiloguesAndFusedAttentionOff) {
  const ScopedVariables off(Variables{{"SLUICE_CUDA_DISABLE", "epilogues,fused_attention"}});
  Census census;
  const Counts counts = StepOfGpt2(census);
  EXPECT_EQ(counts.tensor_core_products, 3 * (4 + 2));  // The head has two pieces.
  EXPECT_EQ(counts.epilogues + counts.fused_attentions, 0);
}

TEST(LibraryJobs, EveryProductOfADeterministicJobRepeats) {
  for (const bool deterministic : {false, true}) {
    Census census;
    const Simulation simulation(census.Watching({.arithmetic = false}));
    Must(Gpt2OnGpus(kTinyGpt2, 2, Precision::kF32).job.Deterministic(deterministic).Compile());
    EXPECT_EQ(census.Count({"matmul(", "repeatable"}), deterministic ? census.Count({"matmul("}) : 0);
    EXPECT_EQ(census.Count({"attention", "repeatable"}), deterministic ? 2 : 0);
  }
}

TEST(LibraryJobs, AResNetChangesNoLayoutButThatOfItsImages) {
  Census census;
  Simulation simulation(census.Watching({.refuses_fusion = true, .arithmetic = false}));
  const ResNetJob job{.model = {},
                      .batch = 16,
                      .image_size = 224,
                      .ranks = 1,
                      .steps = 1,
                      .precision = Precision::kBf16,
                      .evaluates = false};
  Must(Train(job, &simulation).statuses[0]);
  std::vector<Shape> converted;
  for (const KernelSpec& spec : census.specs()) {
    const TensorType& result = spec.outputs[0];
    // Weights get theirs as they are initialised, in f32.
    const bool step =
        std::ranges::count(spec.inputs, DType::kBF16, &TensorType::dtype) > 0 || result.dtype == DType::kBF16;
    const auto differs = [&](const TensorType& input) {
      return input.shape == result.shape && !input.SameOrderAs(result.layout);
    };
    if (step && std::ranges::any_of(spec.inputs, differs)) converted.push_back(result.shape);
  }
  EXPECT_EQ(converted, (std::vector<Shape>{{16, 3, 224, 224}}));
}

}  // namespace
}  // namespace sluice::gpu_sim
