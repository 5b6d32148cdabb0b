#include <cstdlib>
#include <filesystem>

#include "job/data/batches.h"
#include "job/data/image/mixing.h"
#include "test/job/recipes/convnext.h"

namespace sluice::test {
namespace {

using ConvNextRecipe = Recipe;

TEST_F(ConvNextRecipe, HasTheDrawsThatPyTorchWasGiven) {
  const auto masks = [](const Scope& scope, const Inputs& /*in*/) {
    const Value ones = scope.Parameter("ones", {kConvNextBatch}, Initializer::Constant(1));
    Outputs outputs{{"loss", Sum(ones)}};
    for (int stage = 1; stage < 4; ++stage)
      outputs["kept" + std::to_string(stage)] = DropPathOf(scope, stage, ones);
    return outputs;
  };
  Program program = Must(CpuJob(masks).Minimize("loss", Sgd{.lr = 0}).Compile());
  std::map<std::string, std::vector<double>> draws;
  for (int64_t step = 0; step < kConvNextSteps; ++step) {
    const Results results = Must(program.Step({}));
    for (const char* name : {"kept1", "kept2", "kept3"})
      std::ranges::copy(ValuesOf(Must(results.Get(name))), std::back_inserter(draws[name]));
    const image::Blend blend = image::Blend::Draw(kMixup, kCutmix, {32, 32}, AugmentationKey(0, step, -1));
    draws["share"].push_back(blend.share);
    draws["cuts"].push_back(blend.cuts ? 1 : 0);
    for (const int edge : {blend.box.left, blend.box.top, blend.box.width, blend.box.height})
      draws["box"].push_back(edge);
  }
  EXPECT_EQ(std::set(draws["cuts"].begin(), draws["cuts"].end()).size(), 2) << "both kinds must occur";
  Tensors drawn;
  for (const auto& [name, values] : draws)
    drawn[name] = Tensor::Of({kConvNextSteps, std::ssize(values) / kConvNextSteps}, values)
                      .Cast(name == "box" ? DType::kI64 : DType::kF32);
  if (const char* kept = std::getenv("TEST_UNDECLARED_OUTPUTS_DIR"))
    Must(SaveSafetensors(std::string(kept) + "/draws.safetensors", drawn));
  EXPECT_TRUE(Near(drawn, Must(LoadSafetensors("files/draws.safetensors")), 1e-6));
}

TEST_F(ConvNextRecipe, FollowsTimmOnAnyLayout) {
  // On three ranks, pairs of rows lie on two of them.
  const std::pair<int, Parallel> layouts[] = {{1, {}},
                                              {3, {.shard = Shard::kParameters}},
                                              {4, {.tensor = 2, .shard = Shard::kOptimizer}},
                                              {4, {.pipeline = 2, .micro_batches = 4}}};
  for (const auto& [ranks, layout] : layouts) {
    SCOPED_TRACE(ranks);
    TrainConvNext(ranks, layout);
    ExpectPyTorchsResults("convnext");
  }
}

TEST_F(ConvNextRecipe, ResumesExactly) {
  TrainConvNext(2, {});
  std::filesystem::rename("out", "whole");
  TrainConvNext(2, {}, 2);
  TrainConvNext(2, {}, kConvNextSteps, /*resume=*/true);
  for (const std::string file : {"/model.safetensors", "/model_ema.safetensors"})
    EXPECT_TRUE(Near(Must(LoadSafetensors("out" + file)), Must(LoadSafetensors("whole" + file)), 0));
}

// A beta distribution has the mean 1/2 and the variance 1 / (8 alpha + 4).
TEST(BlendTest, DrawsSharesFromABetaDistribution) {
  constexpr int kDraws = 20000;
  for (const double alpha : {1e-3, 0.2, 1.0, 8.0}) {
    double sum = 0;
    double squares = 0;
    for (uint64_t key = 0; key < kDraws; ++key) {
      const double offset = image::Blend::Draw(alpha, 0, {1, 1}, key).share - 0.5;
      sum += offset;
      squares += offset * offset;
    }
    EXPECT_NEAR(sum / kDraws, 0, 0.01) << alpha;
    EXPECT_NEAR(squares / kDraws * (8 * alpha + 4), 1, 0.03) << alpha;
  }
}

}  // namespace
}  // namespace sluice::test
