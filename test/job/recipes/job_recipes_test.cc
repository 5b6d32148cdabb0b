// Recipes in job files.
#include <filesystem>

#include "job/planner/detailed_plan.h"
#include "job/setup/job_setup.h"
#include "test/job/recipes/recipe.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

class EachRecipe : public Recipe, public testing::WithParamInterface<std::string> {};

TEST_P(EachRecipe, FollowsPyTorchOnAnyLayout) {
  const std::pair<int, const char*> layouts[] = {
      {1, "parallel={}"},
      {4, "parallel={tensor: 2, shard: optimizer}"},
      {3, "parallel={shard: parameters}"},
      {4, "parallel={pipeline: 2, micro_batches: 2, shard: gradients, recompute: true}"}};
  for (const auto& [ranks, layout] : layouts) {
    SCOPED_TRACE(layout);
    Must(Run(GetParam(), {layout}, ranks));
    ExpectPyTorchsResults(GetParam());
  }
}

TEST_P(EachRecipe, ResumesExactly) {
  const std::string layout = "parallel.shard=optimizer";
  Must(Run(GetParam(), {layout}, 2));
  std::filesystem::rename("out", "whole");
  Must(Run(GetParam(), {layout, "steps=2"}, 2));
  Must(Run(GetParam(), {layout}, 2, /*resume=*/true));
  for (const std::string file : {"/model.safetensors", "/model_ema.safetensors"}) {
    if (std::filesystem::exists("whole" + file)) {
      EXPECT_TRUE(Near(Must(LoadSafetensors("out" + file)), Must(LoadSafetensors("whole" + file)), 0));
    }
  }
  // On another layout, and from the job that the run has written.
  Must(Run(GetParam(), {layout, "steps=2"}, 2));
  Must(Run("out/job", {"parallel={tensor: 2}", "steps=4"}, 2, /*resume=*/true));
  ExpectPyTorchsResults(GetParam());
}

TEST_P(EachRecipe, IsTimedInTrainingAndInPrediction) {
  testing::internal::CaptureStdout();
  Must(BenchJob({GetParam() + ".yaml"}, /*data_only=*/false, {}));
  Must(BenchInference({GetParam() + ".yaml"}));
  EXPECT_TRUE(Mentions(testing::internal::GetCapturedStdout(), {"timing 4 steps", "timing 4 predictions"}));
}

INSTANTIATE_TEST_SUITE_P(Jobs, EachRecipe, testing::Values("unet", "flow", "gpt2"),
                         [](const auto& info) { return info.param; });

TEST_F(Recipe, EvaluatesAlikeInAnyBatches) {
  const auto evaluate = [&](const std::string& batch) {
    Must(Run("unet", {"steps=0", "data.batch=" + batch}));
    return RowsWith("out", "eval_loss").at(0);
  };
  const nlohmann::json whole = evaluate("8");
  const nlohmann::json parts = evaluate("3");
  for (const auto& [figure, value] : whole.items()) EXPECT_NEAR(parts.at(figure), value, 1e-6) << figure;
  EXPECT_EQ(whole["ema_eval_loss"], whole["eval_loss"]) << "the average begins at the weights";
  EXPECT_DOUBLE_EQ(whole["eval_loss"],
                   whole["eval_loss/dice"].get<double>() + whole["eval_loss/cross_entropy"].get<double>());
}

TEST_F(Recipe, DoesNotComputeAnOutputThatNoLossUses) {
  const auto listing = [](const Keys& keys) {
    return Must(Must(JobSetup::Open({"flow.yaml", keys})).Plan(1, false)).summary.listing;
  };
  EXPECT_EQ(listing({}).find("unused"), std::string::npos);
  EXPECT_NE(listing({"loss=[{kind: model, output: spare}, {kind: mse, output: flow}]"}).find("unused"),
            std::string::npos);
}

TEST_F(Recipe, RefusesWhatDoesNotFitWithTheNamesThatExist) {
  const std::tuple<const char*, const char*, std::vector<std::string>> cases[] = {
      {"unet",
       "optimizer.groups=[{match: [head.*]}, {match: [fc.*]}]",
       {"optimizer.groups[1]", "\"fc.*\" matches no parameter", "head.bias"}},
      {"unet", "optimizer.groups=[{lr_scale: 2}]", {"missing key \"optimizer.groups[0].match\""}},
      {"unet",
       "optimizer.groups=[{match: ['*']}, {match: ['*.bias']}]",
       {"optimizer.groups[1]", "gets no parameter"}},
      {"unet", "model.trainable=[]", {"at least 1 item"}},
      {"unet", "optimizer.groups.match=[a]", {"optimizer.groups is a list"}},
      {"unet", "optimizer={muon: {}}", {"blocks.0.weight", "has 4 axes", "a group"}},
      {"unet", "model.trainable=[fc.*]", {"model.trainable[0]", "blocks.0.weight"}},
      {"unet", "model.eval=[teacher.*]", {"model.eval[0]", "matches no scope", "blocks.0"}},
      {"unet", "loss={kind: mse, target: mask}", {"no column \"mask\"", "[image, label]"}},
      {"unet", "loss={kind: mse}", {"mse needs", "[8,3,6,8]", "u8[8,6,8]"}},
      {"unet", "loss={kind: mse, ignore: 1}", {"mse has no use for the key ignore"}},
      {"unet", "loss=cross_entropy", {"the label 255", "3 classes"}},
      {"unet",
       "loss={kind: cross_entropy, ignore: 255, class_weights: [1, 2]}",
       {"2 class_weights for 3 classes"}},
      {"unet", "loss=[{kind: dice, ignore: 255}, {kind: cross_entropy}]", {"loss[1]", "the same label"}},
      {"unet", "loss=[]", {"at least 1 item"}},
      {"unet", "checkpoint.best=dice", {"no figure \"dice\"", "ema_miou"}},
      {"unet", "early_stopping=2", {"set eval_every"}},
      {"unet", "data.mixup=1", {"data.mixup", "one cross_entropy"}},
      {"flow", "loss=mse", {"must name an output", "[flow, warped, roughness, spare]"}},
      {"flow", "loss={kind: l1, output: warp}", {"no output \"warp\""}},
      {"flow",
       "data.train.tensors.path=files/unet.data.safetensors",
       {"no column for the model's input \"first\"", "[image, label]"}},
      {"flow", "checkpoint.best=eval_loss", {"no data.eval"}}};
  for (const auto& [name, key, parts] : cases) EXPECT_TRUE(Refused(Run(name, {key}), parts)) << key;
  EXPECT_FALSE(std::filesystem::exists("out"));
}

TEST_F(Recipe, RunsAnImportedScopeAsInEvaluation) {
  const Keys keys{"model={onnx: {path: " + start() + "/test/job/onnx/exports/recipe.onnx, train: [token]}}",
                  "data={train: {synthetic: {}}, batch: 2}", "loss=mse", "optimizer={sgd: {lr: 0.1}}"};
  const auto weights = [&](const Keys& more) {
    Keys all = keys;
    all.insert(all.end(), more.begin(), more.end());
    Must(Run("unet", all));
    return Must(LoadSafetensors("out/model.safetensors"));
  };
  const Tensors first = weights({"steps=0"});
  const Tensors kept = weights({"model.eval=[norm]"});
  EXPECT_EQ(ValuesOf(kept.at("norm.running_mean")), ValuesOf(first.at("norm.running_mean")));
  EXPECT_NE(ValuesOf(kept.at("norm.bias")), ValuesOf(first.at("norm.bias")));
  EXPECT_NE(ValuesOf(weights({}).at("norm.running_mean")), ValuesOf(first.at("norm.running_mean")));
}

TEST_F(Recipe, RefusesToResumeWithAnotherLossAndNoticesOtherGroups) {
  Must(Run("flow", {"steps=2"}));
  EXPECT_TRUE(
      Refused(Run("flow", {"loss={kind: mse, output: flow}"}, 1, /*resume=*/true), {"loss is [{kind: mse"}));
  Must(Run("flow", {"optimizer.groups=[{match: ['*.bias'], lr_scale: 2}]"}, 1, /*resume=*/true));
  EXPECT_TRUE(Mentions(printed(), {"optimizer.groups has changed from not set"}));
}

TEST_F(Recipe, ShowsThroughputTheEpochAndTheRate) {
  Must(Run("gpt2"));
  const nlohmann::json row = RowsWith("out", "loss").back();
  EXPECT_NEAR(row["samples_per_s"], 8000 / row["step_ms"].get<double>(),
              1e-5 * row["samples_per_s"].get<double>());
  EXPECT_FLOAT_EQ(row["tokens_per_s"], 6 * row["samples_per_s"].get<float>());
  EXPECT_GT(row["mfu"], 0);
  EXPECT_LT(row["mfu"], 1);
  EXPECT_TRUE(Mentions(printed(), {"step 4/4  epoch 4  loss", "  lr 0.003  ", "perplexity"}));
}

}  // namespace
}  // namespace sluice::test
