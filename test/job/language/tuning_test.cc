// Training from a Hugging Face folder, and the folder that comes of it.
#include <filesystem>

#include "job/planner/detailed_plan.h"
#include "job/setup/job_setup.h"
#include "job/train/rounding.h"
#include "test/job/language/folder_run.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr char kAllKinds[] = "parallel={tensor: 2, pipeline: 2, micro_batches: 2, shard: parameters}";

class EachFamily : public FolderRun, public testing::WithParamInterface<std::string> {};

TEST_P(EachFamily, FollowsTransformersOnOneRankAndOnEight) {
  ExpectTuning(GetParam());
  ExpectTuning(GetParam(), {kAllKinds}, 8);
}

TEST_P(EachFamily, LeavesAFolderThatIsEnoughToGoOnFrom) {
  Must(Run(GetParam(), {"steps=2", "model.dtype=f32"}));
  fs::rename("out", "half");
  for (const char* weights : {"model.weights=half", "model.weights=half/checkpoints/step-2"}) {
    Must(Run(GetParam(), {"steps=1", weights}));
    EXPECT_NEAR(RowsWith("out", "loss").at(0)["loss"], Expected(GetParam()).at("loss").At(2), 2e-5);
  }
}

TEST_P(EachFamily, WritesAConfigForAModelThatTheJobNames) {
  Must(Run(GetParam(), {"steps=0"}));
  fs::rename("out", "named");
  Must(Run("named/job", {"model.weights=", "model.dtype=f32"}));
  fs::rename("out", "random");
  fs::copy_file("folders/" + GetParam() + "/model.safetensors", "random/model.safetensors",
                fs::copy_options::overwrite_existing);
  fs::remove_all("random/checkpoints");
  EXPECT_EQ(Json::parse(ReadBytes("random/config.json"))["model_type"], GetParam());
  ExpectTuning(GetParam(), {"model.weights=random"});
}

INSTANTIATE_TEST_SUITE_P(Folders, EachFamily,
                         testing::Values("llama", "mistral", "qwen2", "qwen3", "gpt2", "bert", "mixtral",
                                         "qwen3_moe"),
                         [](const auto& info) { return info.param; });

// Their rows are packed with documents, and five ranks divide neither the tokens nor the heads.
TEST_F(FolderRun, ContextFollowsTransformers) {
  for (const char* name : {"llama", "mistral", "gpt2", "bert"}) {
    ExpectTuning(name, {"parallel.context=2"}, 4);
    ExpectTuning(name, {"parallel.context=5"}, 5);
    ExpectTuning(name, {"parallel={context: 2, tensor: 2, pipeline: 2, micro_batches: 2}"}, 8);
  }
}

// In Qwen3's folder, one expert gets every token and another none.
TEST_F(FolderRun, ExpertsFollowTransformersBesideEveryOtherKind) {
  for (const char* name : {"mixtral", "qwen3_moe"}) {
    ExpectTuning(name, {"parallel.expert=4"}, 4);
    ExpectTuning(name, {"parallel={expert: 2, context: 2, shard: optimizer}"}, 8);
    ExpectTuning(name, {kAllKinds, "parallel.expert=2", "parallel.recompute=true"}, 8);
  }
  // It has 48 of the 144 choices, where each of 8 would have 18.
  EXPECT_NEAR(RowsWith("out", "expert_load").at(0)["expert_load"], 48.0 / 18, 1e-5);
  EXPECT_TRUE(Refused(Run("mixtral", {"parallel.expert=3"}, 3), {"expert", "3", "4"}));
  EXPECT_TRUE(Refused(Run("llama", {"parallel.expert=2"}, 2), {"expert", "no layer of them"}));
  EXPECT_TRUE(Refused(Run("llama", {"model.llama.experts=4"}), {"it has no experts"}));
  EXPECT_TRUE(Refused(Run("llama", {"model.llama.chosen_experts=3"}), {"chosen_experts", "has no experts"}));
}

TEST_F(FolderRun, AResumeKeepsWhatDecidesItsBits) {
  Must(Run("gpt2", {"steps=1", "parallel={auto: true, micro_batches: 4}"}));
  Must(Run("gpt2", {"steps=2", "parallel.auto=true"}, 1, /*resume=*/true));
  EXPECT_TRUE(Mentions(printed(), {"auto keeps the checkpoint's layout", "micro_batches: 4"}));
  Must(Run("gpt2", {"parallel.auto=true"}, 2, /*resume=*/true));
  EXPECT_TRUE(Mentions(printed(), {"auto chose"}));
  for (const bool first : {false, true}) {
    Must(Run("gpt2", {"steps=1", first ? "parallel.auto=true" : "parallel.auto=false"}));
    Must(Run("gpt2", {first ? "parallel.auto=false" : "parallel.auto=true"}, 1, /*resume=*/true));
    EXPECT_EQ(RowsWith("out", "loss").size(), 3);
  }
  Must(Run("gpt2", {"steps=1", "parallel={fixed_shares: 2, tensor: 2}"}, 2));
  EXPECT_TRUE(Refused(Run("gpt2", {"parallel.fixed_shares=2"}, 2, /*resume=*/true),
                      {"parallel.tensor is 1", "fixed_shares"}));
}

TEST_F(FolderRun, LoraFollowsPeft) {
  for (const char* name : {"qwen2", "gpt2", "bert"}) {
    ExpectLora(name);
    ExpectLora(name, {kAllKinds}, 8);
  }
  const Json config = Json::parse(ReadBytes("out/adapter/adapter_config.json"));
  EXPECT_EQ(config["target_modules"].size(), 4);
  EXPECT_EQ(config["modules_to_save"], Json{"classifier"});
}

TEST_F(FolderRun, ACheckpointKeepsItsAdaptersScale) {
  ExpectLora("gpt2");
  const auto logits = [](const std::string& weights) {
    Must(InferJob({weights, {"device=cpu"}}, "folders/packed.safetensors", "logits.st"));
    return Must(LoadSafetensors("logits.st"));
  };
  EXPECT_TRUE(Near(logits("out/checkpoints/step-3"), logits("out"), 1e-5));
  fs::rename("out", "tuned");
  EXPECT_TRUE(Refused(Run("gpt2", {"model.weights=tuned/checkpoints/step-3", "model.lora={rank: 2}"}),
                      {"has adapters", "alpha 6"}));
}

TEST_F(FolderRun, LoraKeepsFrozenWeightsInTheirOwnTypeAndResumesWithoutThem) {
  const auto bytes = [](const Keys& keys) {
    return Must(Must(JobSetup::Open({"qwen2.yaml", keys})).Plan(1, false)).summary.variable_bytes;
  };
  EXPECT_LT(bytes({"model.lora={rank: 1}"}), bytes({"model.lora={rank: 1}", "model.dtype=f32"}));
  fs::copy("folders/qwen2", "copy");
  const Keys keys{"model.lora={}", "model.weights=copy"};
  Must(Run("qwen2", keys));
  EXPECT_NEAR(RowsWith("out", "loss").at(0)["loss"], Expected("qwen2").at("loss").At(0), 2e-5)
      << "new adapters add nothing";
  fs::rename("out", "whole");
  Must(Run("qwen2", {keys[0], keys[1], "steps=1"}));
  fs::remove_all("copy");
  Must(Run("qwen2", keys, 1, /*resume=*/true));
  for (const std::string file : {"/model.safetensors", "/adapter/adapter_model.safetensors", "/config.json"})
    EXPECT_EQ(ReadBytes("out" + file), ReadBytes("whole" + file)) << file;
}

TEST_F(FolderRun, SavesShardsInTheWeightsOwnTypeAndKeepsThemWhenExtended) {
  Must(Run("qwen2", {"model.shard_size=1000"}));
  EXPECT_FALSE(fs::exists("out/model.safetensors"));
  const Tensors saved = Must(LoadSafetensors("out/model.safetensors.index.json"));
  Tensors widened;
  for (const auto& [name, weight] : saved) {
    EXPECT_EQ(weight.dtype(), DType::kBF16);
    widened[name] = weight.Cast(DType::kF32);
  }
  EXPECT_TRUE(Near(widened, Below(Expected("qwen2"), "model/"), 0x1p-8));
  EXPECT_EQ(Json::parse(ReadBytes("out/config.json"))["dtype"], "bfloat16");
  EXPECT_TRUE(Refused(Run("qwen2", {"model.weights=out"}), {"would delete its own input"}));
  Must(Run("qwen2", {"steps=4"}, 1, /*resume=*/true));
  EXPECT_TRUE(Near(Must(LoadSafetensors("out/previous_model/model.safetensors.index.json")), saved, 0));
  EXPECT_TRUE(Refused(Run("qwen2", {"model={weights: out/previous_model, config: folders/qwen2}"}),
                      {"would delete its own input"}));
  Must(Run("unet"));
  for (const std::string& name : ListFolder("out"))
    EXPECT_FALSE(name.ends_with(".json") || name.starts_with("previous") || name.starts_with("model-"))
        << name;
}

TEST(SavedWeights, KeepTheMeanOfChangesTooSmallFor16Bits) {
  for (const auto& [dtype, spacing] : {std::pair(DType::kBF16, 0x1p-7F), {DType::kF16, 0x1p-10F}}) {
    for (const float sign : {1.0F, -1.0F}) {
      const auto count_of = [&](float value, float result) {
        const Tensor all = Tensor::Of({1000}, std::vector<float>(1000, sign * value));
        const Tensor rounded = RoundWithoutBias(all, dtype, "weight").Cast(DType::kF32);
        return std::ranges::count(rounded.values<float>(), sign * result);
      };
      for (const float exact : {0.0F, 1.0F, 1 + spacing, INFINITY}) EXPECT_EQ(count_of(exact, exact), 1000);
      const int64_t raised = count_of(1 + spacing / 8, 1 + spacing);
      EXPECT_NEAR(raised, 125, 3);
      EXPECT_EQ(raised + count_of(1 + spacing / 8, 1), 1000);
    }
  }
}

TEST_F(FolderRun, NeverReplacesAFileOfTheUsers) {
  WriteBytes("out/config.json", "mine");
  WriteBytes("out/previous_model/notes.txt", "mine");
  for (int again = 0; again < 2; ++again) {
    Must(Run("llama"));
    EXPECT_TRUE(Mentions(printed(), {"has its own config.json"}));
    EXPECT_EQ(ReadBytes("out/config.json"), "mine");
    EXPECT_EQ(ReadBytes("out/previous_model/notes.txt"), "mine");
  }
  WriteBytes("out/adapter/adapter_model.safetensors", "mine");
  EXPECT_TRUE(Refused(Run("llama", {"model.lora={}"}), {"adapter_model.safetensors exists already"}));
  EXPECT_TRUE(fs::exists("out/model.safetensors"));
}

TEST_F(FolderRun, TakesDropoutFromTheFolderUnlessTheJobOverridesIt) {
  for (const char* name : {"gpt2", "bert"}) {
    Must(Run(name, {"model.dropout=", "steps=1"}));
    EXPECT_TRUE(Mentions(ReadBytes("out/job.yaml"), {"dropout: 0.1"}));
    EXPECT_GT(std::abs(RowsWith("out", "loss").at(0)["loss"].get<double>() - Expected(name).at("loss").At(0)),
              1e-4);
  }
}

TEST_F(FolderRun, PlansFromAConfigAlone) {
  WriteBytes("alone/config.json", ReadBytes("folders/qwen3/config.json"));
  const auto plan = [](const std::string& model) {
    return Must(Must(JobSetup::Open({"qwen3.yaml", {model}})).Plan(1, false)).summary.peak_bytes;
  };
  EXPECT_EQ(plan("model={config: alone/config.json}"), plan("model={weights: folders/qwen3}"));
}

TEST_F(FolderRun, BertGetsANewHeadOrGivesEmbeddings) {
  Tensors bare;
  for (const auto& [name, weight] : Below(Must(LoadSafetensors("folders/bert/model.safetensors")), "bert."))
    bare[name] = weight;
  WriteBytes("bare/config.json", ReadBytes("folders/bert/config.json"));
  Must(SaveSafetensors("bare/model.safetensors", bare));
  WriteBytes("names.txt", "no\nmaybe\nyes\n");
  Must(Run("bert", {"model.weights=bare", "model.class_names=names.txt"}));
  EXPECT_TRUE(Mentions(printed(), {"fresh one of 3 classes"}));
  EXPECT_EQ(Json::parse(ReadBytes("out/config.json"))["label2id"]["yes"], 2);

  WriteBytes("bare/modules.json",
             R"([{"path": "pool", "type": "models.Pooling"}, {"type": "models.Normalize"}])");
  WriteBytes("bare/pool/config.json",
             R"({"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true})");
  Must(InferJob({"bare", {"device=cpu"}}, "folders/labelled.safetensors", "embedded.st"));
  EXPECT_TRUE(
      Near(Must(LoadSafetensors("embedded.st")), {{"output", Expected("bert").at("embeddings")}}, 1e-5));
  WriteBytes("bare/pool/config.json", R"({"pooling_mode_max_tokens": true})");
  EXPECT_TRUE(Refused(InferJob({"bare"}, "folders/labelled.safetensors", "embedded.st"),
                      {"pooling_mode_max_tokens"}));
}

TEST_F(FolderRun, AnEmbeddersFolderKeepsItsPooling) {
  Tensors data = Must(LoadSafetensors("folders/labelled.safetensors"));
  data["target"] = Noise("target", Expected("bert").at("embeddings").shape());
  Must(SaveSafetensors("pairs.st", data));
  Must(Run("bert", {"model.bert={pooling: mean, normalize: true}", "data.train.tensors.path=pairs.st",
                    "loss=mse", "optimizer.sgd.lr=0"}));
  Must(InferJob({"out", {"device=cpu"}}, "folders/labelled.safetensors", "embedded.st"));
  EXPECT_TRUE(
      Near(Must(LoadSafetensors("embedded.st")), {{"output", Expected("bert").at("embeddings")}}, 1e-5));
}

TEST_F(FolderRun, ANamedModelResumesWithoutItsFirstFolder) {
  fs::copy("folders/bert", "copy");
  const std::string model = "model={bert: {classes: 3}, weights: copy}";
  Must(Run("bert", {model}));
  fs::rename("out", "whole");
  Must(Run("bert", {model, "steps=1"}));
  fs::remove_all("copy");
  Must(Run("bert", {model}, 1, /*resume=*/true));
  EXPECT_EQ(ReadBytes("out/model.safetensors"), ReadBytes("whole/model.safetensors"));
}

TEST_F(FolderRun, RefusesWhatItDoesNotImplement) {
  const std::tuple<const char*, const char*, std::vector<std::string>> changes[] = {
      {"llama", R"({"model_type": "gemma"})", {"model.weights", "\"gemma\"", "no built-in model"}},
      {"llama", R"({"rope_parameters": {"rope_type": "yarn"}})", {"rope_parameters", "\"yarn\""}},
      {"llama", R"({"rope_parameters": {"factor": null}})", {"needs factor"}},
      {"qwen2", R"({"layer_types": ["sliding_attention", "full_attention"]})", {"layer_types"}},
      {"mistral", R"({"layer_types": ["sliding_attention", "full_attention"]})", {"layer_types"}},
      {"gpt2", R"({"attn_pdrop": 0.2})", {"attn_pdrop is 0.2", "model.dropout"}},
      {"gpt2", R"({"n_inner": 7})", {"n_inner is 7"}},
      {"bert", R"({"position_embedding_type": "relative_key"})", {"relative_key"}},
      {"bert", R"({"architectures": ["BertForTokenClassification"]})", {"BertForSequenceClassification"}}};
  for (const auto& [name, patch, parts] : changes) {
    fs::remove_all("changed");
    Json config = Json::parse(ReadBytes(std::string("folders/") + name + "/config.json"));
    config.merge_patch(Json::parse(patch));
    WriteBytes("changed/config.json", config.dump());
    fs::copy(std::string("folders/") + name + "/model.safetensors", "changed");
    EXPECT_TRUE(Refused(Run(name, {"model={weights: changed}"}), parts)) << patch;
  }
  fs::remove("changed/config.json");
  const std::pair<const char*, std::vector<std::string>> keys[] = {
      {"model={weights: changed}", {"no config.json", "name its model"}},
      {"model={config: absent.json}", {"model.config", "absent.json"}},
      {"model={dropout: 0}", {"model needs one of"}},
      {"model.lora={targets: [query]}", {"model.lora", "\"query\" matches no linear layer", "q_proj"}},
      {"model={weights: folders/llama, lora: {}, freeze: ['*']}", {"excludes model.freeze"}},
      {"model={mlp: {widths: [2, 2]}, lora: {}}", {"not for model.mlp"}},
      {"model.llama={window: 2}", {"no sliding window"}},
      {"data.pack=true", {"data.pack", "text and chat"}}};
  for (const auto& [key, parts] : keys) EXPECT_TRUE(Refused(Run("llama", {key}), parts)) << key;
}

}  // namespace
}  // namespace sluice::test
