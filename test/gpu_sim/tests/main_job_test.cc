// Job files, as `sluice run` takes them, on two simulated GPUs.
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/api/support.h"
#include "test/job/files/scratch.h"
#include "tools/cli/commands/commands.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

class SimulatedFashionMnist : public ScratchTest {
 protected:
  // The example's own file, with made-up images of the same form where it looks for its data.
  void WriteJob(int training_images, int test_images) {
    WriteBytes("job.yaml", ReadBytes(start() + "/examples/fashion_mnist.yaml"));
    for (const auto& [name, count] : {std::pair{"train", training_images}, std::pair{"t10k", test_images}}) {
      std::string pixels;
      std::string labels;
      for (const double noise : test::ValuesOf(test::Noise(name, {count, 28, 28})))
        pixels += static_cast<char>(static_cast<int>(128 + 127 * noise));
      for (const double label : test::ValuesOf(test::Labels(name, count))) labels += static_cast<char>(label);
      const std::string stem = absl::StrCat("data/fashion-mnist/", name);
      WriteBytes(stem + "-images-idx3-ubyte.gz", IdxBytes({count, 28, 28}, pixels));
      WriteBytes(stem + "-labels-idx1-ubyte.gz", IdxBytes({count}, labels));
    }
  }

  // Returns the weights.
  Tensors Train(const std::string& folder, const std::vector<std::string>& overrides) {
    const JobOptions options{here() + "/job.yaml", overrides};
    test::OnRanks(Must(RanksOfJob(options)), [&](const Cluster& cluster) {
      Must(RunJob(options, {.folder = here() + "/" + folder}, cluster));
    });
    return Must(LoadSafetensors(here() + "/" + folder + "/model.safetensors"));
  }
};

// The batch is small, since each product is a plain loop here.
TEST_F(SimulatedFashionMnist, TrainsToTheCpusWeights) {
  WriteJob(12, 3);
  const Tensors early = Train("early", {"device=cpu", "threads=1", "data.batch=4", "steps=1"});
  const Tensors expected = Train("cpu", {"device=cpu", "threads=1", "data.batch=4", "epochs=1"});
  Simulation simulation({.gpus = 2, .seed = 1});
  const Tensors actual = Train("cuda", {"device=cuda", "data.batch=4", "epochs=1"});
  ExpectNoFaults(simulation);
  EXPECT_GT(simulation.TakeCounts().collectives, 0);
  EXPECT_TRUE(test::Near(actual, expected, 1e-5));
  EXPECT_FALSE(test::Near({{"fc", actual.at("fc.weight")}}, {{"fc", early.at("fc.weight")}}, 1e-4));
}

TEST_F(SimulatedFashionMnist, RunsItsOwnBatchAndEpochsInOrderAndSaysWhatItsPrecisionCosts) {
  WriteJob(256, 144);
  for (const std::string precision : {"f32", "bf16"}) {
    Simulation simulation({.gpus = 2, .arithmetic = false});
    testing::internal::CaptureStdout();
    Train(precision, {"device=cuda", "precision=" + precision});
    const std::string printed = testing::internal::GetCapturedStdout();
    ExpectNoFaults(simulation);
    const bool says = absl::StrContains(printed, "uses no tensor cores; set `precision: bf16`");
    EXPECT_EQ(says, precision == "f32") << printed;
    EXPECT_EQ(says, simulation.TakeCounts().tensor_core_products == 0);
  }
}

using SimulatedLlama = SimulatedFashionMnist;

TEST_F(SimulatedLlama, TrainsToTheCpusWeights) {
  WriteBytes("job.yaml", R"(
model: {llama: {layers: 1, heads: 4, kv_heads: 2, width: 16, mlp_width: 6, vocab: 6, tied: true, pad_token: 2}}
data: {train: {synthetic: {shape: [5]}}, batch: 4}
optimizer: {rmsprop: {lr: 0.01, eps: 0.01}, schedule: {wsd: {decay_steps: 2}}}
steps: 3
launch: {nproc_per_node: 2}
parallel: {tensor: 2}
)");
  const Tensors expected = Train("cpu", {"device=cpu", "threads=1"});
  Simulation simulation({.gpus = 2, .seed = 1});
  EXPECT_TRUE(test::Near(Train("cuda", {"device=cuda"}), expected, 1e-5));
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
