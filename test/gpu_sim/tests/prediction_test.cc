// The predictor on a simulated GPU: each concurrent call has streams of its own, and all share the weights.
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "job/sluice.h"
#include "test/gpu_sim/tests/expectations.h"

namespace sluice::gpu_sim {
namespace {

Tensor Waves(const Shape& shape, double phase) {
  Tensor tensor(DType::kF32, shape);
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.values<float>()[i] =
        static_cast<float>(0.6 + 0.5 * std::sin(phase + 1.7 * static_cast<double>(i)));
  return tensor;
}

Outputs Net(const Scope& scope, const Inputs& in) {
  const Value image =
      Relu(nn::BatchNorm(scope / "bn", nn::Conv2d(scope / "conv", in["x"], 4, 3, {.bias = false})));
  return {{"y", image}};
}

Tensors Weights(double phase) {
  Tensors weights{{"conv.weight", Waves({4, 2, 3, 3}, phase)}};
  for (const std::string name : {"weight", "bias", "running_mean", "running_var"})
    weights["bn." + name] = Waves({4}, ++phase);
  return weights;
}

Predictor Compile(DeviceKind device) {
  return JobBuilder(Net).Input("x", {1, 2, 5, 5}).Device(device).CompilePredictor({.max_plans = 2}).value();
}

TEST(SimulatedPrediction, ConcurrentCallsMatchTheCpuBeforeAndAfterNewWeights) {
  for (const uint64_t seed : {0, 1}) {
    Simulation simulation({.seed = seed});
    {
      Predictor cpu = Compile(DeviceKind::kCpu);
      Predictor gpu = Compile(DeviceKind::kCuda);
      const auto compare = [&](int64_t rows) {
        const Tensors inputs{{"x", Waves({rows, 2, 5, 5}, 0)}};
        const Tensor expected = cpu.Run(inputs).value().at("y");
        const Tensor actual = gpu.Run(inputs).value().at("y");
        ASSERT_EQ(actual.shape(), expected.shape());
        for (int64_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual.At(i), expected.At(i), 1e-4);
      };
      for (const double phase : {1, 2}) {
        ASSERT_TRUE(cpu.SetWeights(Weights(phase)).ok());
        ASSERT_TRUE(gpu.SetWeights(Weights(phase)).ok());
        const auto call = [&](int64_t first) {
          for (int64_t turn = first; turn < first + 4; ++turn) compare(1 + turn % 3);
        };
        const std::jthread other(call, 0);
        call(1);
      }
    }
    ExpectNoFaults(simulation);
  }
}

TEST(SimulatedPrediction, ReportsAComputedIndexThatIsOutOfRange) {
  Simulation simulation({});
  {
    const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"y", Gather(scope.Constant(Tensor::Of<float>({3}, {5, 6, 7})), in["i"] + 1, 0)}};
    };
    const Predictor gpu = JobBuilder(model)
                              .Input("i", {1, 2}, DType::kI64)
                              .Device(DeviceKind::kCuda)
                              .CompilePredictor()
                              .value();
    const auto run = [&](int64_t i) { return gpu.Run({{"i", Tensor::Of<int64_t>({1, 2}, {0, i})}}); };
    EXPECT_TRUE(run(-5).status().message().ends_with("the index -4 is out of range for an axis of size 3"));
    EXPECT_EQ(run(1).value().at("y").At(1), 7);
  }
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
