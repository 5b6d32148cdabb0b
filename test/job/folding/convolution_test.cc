// Convolutions of any geometry against what make_expected.py recorded from PyTorch.
#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "job/record/recorder.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using Layer = std::function<Value(const Scope&, Value)>;

Tensor Expected(const std::string& name, const std::string& key) {
  static const Tensors kAll = Must(LoadSafetensors("test/job/folding/expected.safetensors"));
  return kAll.at(name + "." + key);
}

Layer General(const Shape& weight, const Shape& bias, const ops::ConvGeometry& geometry, bool transposed) {
  return [=](const Scope& scope, Value x) {
    const Value w = scope.Parameter("weight", weight, Initializer::Constant(0));
    const Value b = scope.Parameter("bias", bias, Initializer::Constant(0));
    Recorder& recorder = Recorder::At(scope);
    const auto convolve = transposed ? ops::TransposedConvolution : ops::Convolution;
    return recorder.Wrap(
        convolve(recorder.graph(), recorder.Id(x), recorder.Id(w), recorder.Id(b), geometry));
  };
}

Layer Recorded(const std::string& name) {
  const Tensor lists = Expected(name, "geometry");
  const auto list = [&](int64_t row) {
    const std::span<const int64_t> values =
        lists.values<int64_t>().subspan(row * lists.shape()[1], lists.shape()[1]);
    return Shape(values.begin(), values.end());
  };
  return General(Expected(name, "weight").shape(), Expected(name, "bias").shape(),
                 {list(0), list(1), list(2), list(3), list(4)[0]}, name.starts_with("transposed"));
}

// One step of SGD at rate 1 takes each parameter's gradient from it. The parameter "x" is added to the input.
void ExpectAsRecorded(const std::string& name, const Layer& layer, const Cluster& cluster) {
  SCOPED_TRACE(name);
  const Tensors inputs{{"zeros", Tensor(DType::kF32, Expected(name, "x").shape())},
                       {"dy", Expected(name, "dy")}};
  const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
    const Value y =
        layer(scope, in["zeros"] + scope.Parameter("x", in["zeros"].shape(), Initializer::Constant(0)));
    return {{"y", y}, {"loss", Sum(y * in["dy"])}};
  };
  JobBuilder job = CpuJob(model).Minimize("loss", Sgd{.lr = 1});
  for (const auto& [input, tensor] : inputs) job.Input(input, tensor.shape());
  Program program = Must(job.Compile(cluster));
  Tensors before;
  Tensors after;
  for (const std::string key : {"x", "weight", "bias"}) {
    before[key] = Expected(name, key);
    after[key] = Tensor(DType::kF32, before[key].shape());
    std::ranges::transform(before[key].values<float>(), Expected(name, "d" + key).values<float>(),
                           after[key].values<float>().begin(), std::minus());
  }
  Must(program.SetWeights(before));
  const Tensors y{{"y", Expected(name, "y")}};
  EXPECT_TRUE(Near({{"y", Must(Must(program.Evaluate(inputs)).Get("y"))}}, y, 1e-5));
  EXPECT_TRUE(Near({{"y", Must(Must(program.Step(inputs)).Get("y"))}}, y, 1e-5));
  EXPECT_TRUE(Near(Must(program.Weights()), after, 1e-5));
}

TEST(Convolutions, MatchPyTorchOnOneRankAndOnTwo) {
  for (const std::string name : {"conv1d", "conv1d_causal", "conv2d_lopsided", "conv3d", "transposed1d",
                                 "transposed2d", "transposed2d_lopsided", "transposed3d"}) {
    ExpectAsRecorded(name, Recorded(name), Cluster());
    OnRanks(2, [&](const Cluster& cluster) { ExpectAsRecorded(name, Recorded(name), cluster); });
  }
}

TEST(Convolutions, LayersMatchPyTorch) {
  const std::pair<std::string, Layer> layers[] = {
      {"conv1d",
       [](const Scope& scope, Value x) {
         return nn::Conv1d(scope, x, 6, 3, {.stride = 2, .padding = 2, .dilation = 2, .groups = 2});
       }},
      {"transposed1d",
       [](const Scope& scope, Value x) {
         return nn::ConvTranspose1d(
             scope, x, 6, 3, {.stride = 3, .padding = 2, .output_padding = 1, .dilation = 2, .groups = 2});
       }},
      {"transposed2d", [](const Scope& scope, Value x) {
         return nn::ConvTranspose2d(scope, x, 2, 3,
                                    {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2});
       }}};
  for (const auto& [name, layer] : layers) ExpectAsRecorded(name, layer, Cluster());
}

JobBuilder JobOf(const Shape& shape, const Layer& layer) {
  return CpuJob(
             [layer](const Scope& scope, const Inputs& in) { return Outputs{{"y", layer(scope, in["x"])}}; })
      .Input("x", shape);
}

TEST(Convolutions, TransposedWeightsAreBoundedByTheirOutputs) {
  const Layer layer = [](const Scope& scope, Value x) { return nn::ConvTranspose2d(scope, x, 4, 5); };
  Program program = Must(JobOf({1, 30, 2, 2}, layer).Compile());
  const std::vector<double> weights = ValuesOf(Must(program.Weights()).at("weight"));
  EXPECT_NEAR(std::ranges::max(weights), 1 / std::sqrt(4 * 5 * 5), 1e-3);
}

TEST(Convolutions, SayWhatIsWrong) {
  const auto status = [](const Shape& x, const Layer& layer) { return JobOf(x, layer).Plan().status(); };
  const ops::ConvGeometry plain{{1}, {0}, {0}, {1}};
  EXPECT_TRUE(Refused(status({2, 3}, General({4, 3}, {4}, plain, false)), {"[2,3]", "1 to 3 spatial axes"}));
  EXPECT_TRUE(Refused(status({2, 3, 5}, General({4, 3, 2}, {3}, plain, true)), {"3 channels", "expects 4"}));
  EXPECT_TRUE(
      Refused(status({2, 3, 5}, General({4, 3, 2}, {3}, plain, false)), {"bias is f32[3]", "f32[4]"}));
  EXPECT_TRUE(Refused(status({2, 3, 5}, General({4, 3, 6}, {4}, plain, false)),
                      {"axis 2", "smaller than the window [6]"}));
  EXPECT_TRUE(Refused(status({2, 3, 5, 5}, General({4, 3, 1, 1}, {4}, plain, false)), {"strides [1]"}));
  EXPECT_TRUE(
      Refused(status({2, 3, 5}, General({3, 3, 1}, {3}, {{1}, {3}, {2}, {1}}, true)), {"pads 3 and 2"}));
  const auto transposed = [&](const nn::ConvTransposeOptions& options) {
    return status({2, 4, 5},
                  [&](const Scope& scope, Value x) { return nn::ConvTranspose1d(scope, x, 6, 3, options); });
  };
  EXPECT_TRUE(Refused(transposed({.stride = 0}), {"strides [0]"}));
  EXPECT_TRUE(Refused(transposed({.padding = -1}), {"padding -1"}));
  EXPECT_TRUE(Refused(transposed({.stride = 2, .output_padding = 2}), {"output_padding 2"}));
  EXPECT_TRUE(Refused(transposed({.groups = 4}), {"4 groups", "6 output"}));
}

}  // namespace
}  // namespace sluice::test
