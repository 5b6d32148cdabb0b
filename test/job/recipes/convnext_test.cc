// timm's recipe for ConvNeXt, with the public trainer.
#include <cstdlib>
#include <filesystem>

#include "job/data/batches.h"
#include "job/data/image/mixing.h"
#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

constexpr int64_t kConvNextSteps = 4;
constexpr int64_t kConvNextBatch = 8;
constexpr double kMixup = 0.8;
constexpr double kCutmix = 1;

Value DropPathOf(const Scope& scope, int stage, Value x) {
  return nn::DropPath(scope / "stages" / stage / "drop", x, 0.2 * stage);
}

Outputs ConvNext(const Scope& scope, const Inputs& in) {
  const auto norm = [](const Scope& own, Value x) { return nn::LayerNorm(own, x, {.eps = 1e-6}); };
  const auto norm2d = [&](const Scope& own, Value x) {
    return Transpose(norm(own, Transpose(x, {0, 2, 3, 1})), {0, 3, 1, 2});
  };
  Value x = norm2d(scope / "stem" / 1, nn::Conv2d(scope / "stem" / 0, in["input"], 4, 4, {.stride = 4}));
  for (int stage = 0; stage < 4; ++stage) {
    const int64_t width = stage < 2 ? 4 : 8;
    const Scope down = scope / "stages" / stage / "downsample";
    if (stage > 0) x = nn::Conv2d(down / 1, norm2d(down / 0, x), width, 2, {.stride = 2});
    const Scope block = scope / "stages" / stage / "blocks" / 0;
    Value y =
        Transpose(nn::Conv2d(block / "conv_dw", x, width, 3, {.padding = 1, .groups = width}), {0, 2, 3, 1});
    y = nn::Linear(block / "mlp.fc2",
                   nn::Gelu(nn::Linear(block / "mlp.fc1", norm(block / "norm", y), 4 * width)), width);
    x = DropPathOf(scope, stage, Transpose(y * block.Parameter("gamma", {width}, {}), {0, 3, 1, 2})) + x;
  }
  const Value logits = nn::Linear(scope / "head.fc", norm(scope / "head.norm", nn::GlobalAveragePool(x)), 6);
  return Classification(scope, logits, in["target"], {.label_smoothing = 0.1});
}

class ConvNextRecipe : public Recipe {
 protected:
  static void TrainOn(int ranks, const Parallel& layout, int64_t steps = kConvNextSteps,
                      bool resume = false) {
    const Tensors stored = Must(LoadSafetensors("files/convnext.safetensors"));
    const Tensor images(DType::kF32, {kConvNextBatch, 3, 32, 32});
    for (int64_t i = 0; i < images.size(); ++i)
      images.values<float>()[i] = stored.at("coarse").values<float>()[i / 128 * 8 + i % 32 / 4];
    const AdamW adamw{.lr = 4e-3, .eps = 1e-5, .weight_decay = 0.5};
    AdamW undecayed = adamw;
    undecayed.weight_decay = 0;
    JobBuilder job = CpuJob(ConvNext).Minimize("loss", adamw).Average(0.7).Parallelize(layout);
    job.Group({"*.bias", "*.gamma", "*norm.*", "stem.1.*", "*.downsample.0.*"}, undecayed);
    OnRanks(ranks, [&](const Cluster& cluster) {
      const TrainerOptions::Data data{
          .train = sources::InMemory({{"input", images}, {"target", stored.at("target")}}),
          .batch = kConvNextBatch,
          .shuffle = false,
          .mixup = kMixup,
          .cutmix = kCutmix,
          .classes = 6};
      Must(Train(job,
                 {.out = "out",
                  .data = data,
                  .steps = steps,
                  .weights = "files/convnext.first.safetensors",
                  .resume = resume,
                  .overwrite = !resume},
                 cluster));
    });
  }
};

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
    TrainOn(ranks, layout);
    ExpectPyTorchsResults("convnext");
  }
}

TEST_F(ConvNextRecipe, ResumesExactly) {
  TrainOn(2, {});
  std::filesystem::rename("out", "whole");
  TrainOn(2, {}, 2);
  TrainOn(2, {}, kConvNextSteps, /*resume=*/true);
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
