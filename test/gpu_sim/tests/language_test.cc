// Language models on simulated GPUs, beside transformers' results.
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/language/folder_run.h"

namespace sluice::gpu_sim {
namespace {

using SimulatedFolder = test::FolderRun;

TEST_F(SimulatedFolder, EachFamilyFollowsTransformers) {
  const Simulation simulation({.gpus = 2, .seed = 1});
  for (const char* name : {"llama", "mistral", "qwen2"})
    ExpectTuning(name, {"device=cuda", "parallel.tensor=2"}, 2);
  for (const char* name : {"qwen3", "gpt2", "bert"})
    ExpectTuning(name, {"device=cuda", "parallel.pipeline=2"}, 2);
  for (const char* name : {"mixtral", "qwen3_moe"})
    ExpectTuning(name, {"device=cuda", "parallel.expert=2"}, 2);
  ExpectLora("qwen2", {"device=cuda", "parallel.shard=parameters"}, 2);
  ExpectNoFaults(simulation);
}

TEST_F(SimulatedFolder, AGeneratedTokenIsOneLaunch) {
  Simulation simulation;
  Generator generator = test::Must(Generator::Load("folders/qwen2", {"device=cuda"}));
  const auto launches = [&](int tokens) {
    simulation.TakeCounts();
    const auto texts = test::Must(generator.Continue({{3}}, {.max_tokens = tokens}));
    EXPECT_EQ(std::ssize(texts[0]), tokens);
    return simulation.TakeCounts().launches;
  };
  launches(8);
  EXPECT_EQ(launches(8) - launches(3), 5);
  ExpectNoFaults(simulation);
}

TEST_F(SimulatedFolder, GreedyTextIsTransformers) {
  const Simulation simulation({.gpus = 2, .seed = 2});
  ExpectGreedyText("qwen2", {"device=cuda"}, 2);
  ExpectGreedyText("gpt2", {"device=cuda"});
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
