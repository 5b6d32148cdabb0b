// ONNX's operators on a simulated GPU.
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;
using test::Noise;
using SimulatedOnnx = ScratchTest;

TEST_F(SimulatedOnnx, EachOperatorMatchesOnnxRuntime) {
  const Simulation simulation;
  test::ExpectOnnxRuntimesResults(start() + "/test/job/onnx/exports/", DeviceKind::kCuda);
  ExpectNoFaults(simulation);
}

// The tests of the Python package hold the CPU's gradients against PyTorch's.
TEST_F(SimulatedOnnx, RecurrenceAndSelectionTrainAsOnTheCpu) {
  test::ModelFile file = test::ModelFile().Input("x", {-1, 5, 3}).Store("k", Shape{3});
  file.Store("w", Noise("w", {1, 24, 3})).Store("r", Noise("r", {1, 24, 6})).Store("b", Noise("b", {1, 48}));
  file.Node("Transpose", {"x"}, {"steps"}, {{"perm", Shape{1, 0, 2}}});
  file.Node("LSTM", {"steps", "w", "r", "b"}, {"states"}, {{"hidden_size", 6}});
  file.Node("Einsum", {"states"}, {"sums"}, {{"equation", "tdbh->bh"}})
      .Node("TopK", {"sums", "k"}, {"y", "at"});
  const OnnxModel model = Must(file.Load());
  const auto train = [&](DeviceKind device, int ranks) {
    Tensors weights;
    test::OnRanks(ranks, [&](const Cluster& cluster) {
      JobBuilder job = test::CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
        return {{"loss", Mean(model(scope, {{"x", in["x"]}}).at("y"))}};
      });
      job.Device(device).Input("x", {4, 5, 3}).Minimize("loss", Sgd{.lr = 0.5});
      Program program = Must(job.Compile(cluster));
      for (int step = 0; step < 2; ++step) Must(program.Step({{"x", Noise("x", {4, 5, 3})}}));
      const Tensors whole = Must(program.Weights());
      if (cluster.rank() == 0) weights = whole;
    });
    return weights;
  };
  const Tensors expected = train(DeviceKind::kCpu, 1);
  EXPECT_FALSE(test::Near({{"r", expected.at("r")}}, {{"r", Noise("r", {1, 24, 6})}}, 1e-3));
  const Simulation simulation({.gpus = 2, .seed = 1});
  EXPECT_TRUE(test::Near(train(DeviceKind::kCuda, 2), expected, 1e-5));
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
