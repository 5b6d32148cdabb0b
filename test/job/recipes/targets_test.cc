// Targets that are like their logits.
#include <cmath>

#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

// Its logits are always 2, -1 and 0.5.
class DenseTargets : public Recipe {
 protected:
  absl::Status Evaluate(const std::string& loss, const Tensor& targets) {
    Must(SaveSafetensors("data.st", {{"input", Tensor(DType::kF32, {2, 1})}, {"target", targets}}));
    Must(SaveSafetensors("weights.st", {{"0.weight", Tensor(DType::kF32, {3, 1})},
                                        {"0.bias", Tensor::Of<float>({3}, {2, -1, 0.5})}}));
    return Run("unet",
               {"model={mlp: {widths: [1, 3]}, weights: weights.st}", "loss=" + loss, "steps=1",
                "optimizer={sgd: {lr: 0}}",
                "data={train: {tensors: {path: data.st}}, eval: {tensors: {path: data.st}}, batch: 2}"});
  }
  static Tensor Targets(const std::vector<float>& values) { return Tensor::Of({2, 3}, values); }
};

TEST_F(DenseTargets, OfBceThatAreIgnoredDoNotCount) {
  const auto softplus = [](double x) { return std::log1p(std::exp(x)); };
  const double expected = (softplus(-2) + softplus(0.5) + softplus(2) + softplus(-1)) / 4;
  for (const DType dtype : {DType::kF32, DType::kI64}) {
    for (const auto& [loss, other] : {std::pair("bce", -100.F), {"{kind: bce, ignore: 255}", 255.F}}) {
      Must(Evaluate(loss, Targets({1, -100, 0, 0, 0, other}).Cast(dtype)));
      EXPECT_NEAR(RowsWith("out", "loss").at(0)["loss"], expected, 1e-6);
      const nlohmann::json row = RowsWith("out", "eval_loss").at(0);
      EXPECT_NEAR(row["eval_loss"], expected, 1e-6);
      EXPECT_EQ(row["accuracy"], 0.5);
      EXPECT_EQ(row["count"], 4);
    }
  }
}

TEST_F(DenseTargets, MustBeProbabilities) {
  const Tensor white = Targets({1, 0, 0, 0, 255, 0});
  EXPECT_TRUE(Refused(Evaluate("bce", white), {"data.st", "sample 1 has the target 255", "from 0 to 1"}));
  EXPECT_TRUE(
      Refused(Evaluate("bce", white.Cast(DType::kU8)), {"sample 1 has the label 255", "from 0 to 1"}));
  EXPECT_TRUE(
      Refused(Evaluate("cross_entropy", Targets({1, 0, 0, 2, -1, 0})), {"sample 1 has the target 2"}));
  EXPECT_TRUE(
      Refused(Evaluate("cross_entropy", Targets({1, 0, 0, 1, 1, 0})), {"sample 1", "add up to 2", "bce"}));
  Must(Evaluate("cross_entropy", Targets({1, 0, 0, 0.33, 0.33, 0.33})));
}

TEST(BinaryMasks, LeaveOutBothIgnoredLabels) {
  const auto model = [](const Scope& scope, const Inputs& in) {
    Outputs outputs = BinaryClassification(scope, in["logits"], in["mask"], {.ignore = 255, .class_axis = 1});
    outputs["dice"] = Dice(in["logits"], in["mask"], {.ignore = 255, .class_axis = 1});
    return outputs;
  };
  const Shape shape{1, 1, 2, 3};
  const Predictor predictor =
      Must(CpuJob(model).Input("logits", shape).Input("mask", shape, DType::kI64).CompilePredictor());
  const Tensors outputs =
      Must(predictor.Run({{"logits", Tensor::Of<float>(shape, {50, 50, -50, -50, 50, 50})},
                          {"mask", Tensor::Of<int64_t>(shape, {1, 0, 1, 0, 255, -100})}}));
  EXPECT_NEAR(outputs.at("dice").At(0), 1 - (2 * 1 + 1.0) / (2 + 2 + 1), 1e-6);
  EXPECT_EQ(outputs.at("intersections").At(0), 1);
  EXPECT_EQ(outputs.at("unions").At(0), 3);
}

}  // namespace
}  // namespace sluice::test
