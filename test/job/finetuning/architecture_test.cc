// What a folder's config.json says of the arithmetic, against the logits that make_expected.py recorded.
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "test/job/finetuning/fixture.h"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;

// Neither has heads or an epsilon.
constexpr char kSmallVit[] = "model={vit: {layers: 1, width: 12, patch: 2, image_size: 4, mlp_ratio: 1}}";
constexpr char kSmallGpt2[] = "model={gpt2: {layers: 1, width: 8, context: 4, vocab: 5}}";
constexpr char kSynthetic[] = "data={train: {synthetic: {}}, batch: 2}";

class Architecture : public FineTuning {
 protected:
  // Makes it hub/, and gives a model for it.
  std::string Download(const std::string& folder) {
    fs::remove_all("hub");
    for (const auto& file : fs::directory_iterator(start() + "/test/job/finetuning/folders/" + folder))
      WriteBytes("hub/" + file.path().filename().string(), ReadBytes(file.path()));
    example_ = Must(LoadSafetensors("hub/example.safetensors"));
    Must(SaveSafetensors("input.st", {{"input", example_.at("input")}}));
    if (folder == "llama") return "model={llama: {}}";
    return folder == "gpt2" ? kSmallGpt2 : kSmallVit;
  }

  testing::AssertionResult GivesItsLogits(const Overrides& overrides) {
    Must(Infer("input.st", overrides, "model.yaml"));
    return Near(Logits(), {{"output", example_.at("output")}}, 1e-5);
  }

  Tensors example_;
};

TEST_F(Architecture, TheFolderGivesHeadsAndEpsilonAndARunKeepsThem) {
  for (const std::string folder : {"timm", "vit", "gpt2"}) {
    const std::string model = Download(folder);
    EXPECT_TRUE(GivesItsLogits({model, kHub})) << folder;
    Must(Train({model, kHub, kSynthetic}));
    EXPECT_TRUE(GivesItsLogits({model, kTrained})) << folder;
    Must(Train({model, kHub, kSynthetic, "steps=1", "optimizer={sgd: {lr: 0}}"}));
    EXPECT_TRUE(GivesItsLogits({model, "model.weights=out/checkpoints/step-1"})) << folder;

    Must(Train({model, kHub, kSynthetic, "steps=2"}, {.folder = "whole", .overwrite = true}));
    Must(Train({model, kHub, kSynthetic, "steps=1", "checkpoint.every=1"}));
    fs::remove_all("hub");
    Must(Train({model, kHub, kSynthetic, "steps=2"}, {.folder = "out", .resume = true}));
    EXPECT_EQ(ReadBytes("out/model.safetensors"), ReadBytes("whole/model.safetensors")) << folder;
  }
}

constexpr char kExampleData[] = "data={train: {tensors: {path: hub/example.safetensors}}, batch: 4}";

TEST_F(Architecture, AFolderNeedsNoMoreThanItsPath) {
  for (const char* name : {"gpt2", "llama", "timm", "vit"}) {
    Download(name);
    EXPECT_TRUE(GivesItsLogits({"model={weights: hub}"})) << name;
    Must(Train(
        {"model={weights: hub, dropout: 0}", name == std::string("llama") ? kExampleData : kSynthetic}));
    EXPECT_TRUE(GivesItsLogits({"model={weights: out}"})) << name;
  }
}

TEST_F(Architecture, LlamaFollowsTransformersOnAnyLayout) {
  const std::string model = Download("llama");
  EXPECT_TRUE(GivesItsLogits({model, kHub}));
  Tensors trained;
  for (const auto& [name, tensor] : example_) {
    if (name.starts_with("trained.")) trained[name.substr(name.find('.') + 1)] = tensor;
  }
  const std::pair<int, std::string> layouts[] = {
      {1, "parallel={}"}, {8, "parallel={tensor: 2, pipeline: 2, micro_batches: 2, shard: parameters}"}};
  for (const auto& [ranks, layout] : layouts) {
    const Overrides job{model, kHub, kExampleData, "optimizer={sgd: {lr: 0.1}}", "steps=3", layout};
    OnRanks(ranks, [&](const Cluster& cluster) {
      Must(RunJob({"job.yaml", job}, {.folder = "out", .overwrite = true}, cluster));
    });
    EXPECT_TRUE(Near(Saved(), trained, 2e-5)) << layout;
  }
  Must(Train({model, kHub, kExampleData}));
  EXPECT_TRUE(GivesItsLogits({model, kTrained}));
}

TEST_F(Architecture, ALlamaThatWeLackIsRefused) {
  const Overrides job{Download("llama"), kHub, kExampleData};
  for (const auto& [fields, cause] :
       {std::pair{R"("model_type": "llama", "rope_scaling": {"rope_type": "dynamic"})",
                  R"(rope_type is "dynamic")"},
        {R"("rope_parameters": {"rope_type": "yarn"})", R"(rope_type is "yarn")"},
        {R"("model_type": "gemma")", R"(model_type is "gemma")"}}) {
    WriteBytes("hub/config.json", absl::StrCat("{", fields, "}"));
    EXPECT_TRUE(Refused(Train(job), {"config.json", cause})) << fields;
  }
  fs::remove("hub/config.json");
  EXPECT_TRUE(Refused(Train(job), {"model.llama", "no config.json", "heads, rope_theta and norm_eps"}));
  EXPECT_TRUE(Refused(Train({"model={llama: {layers: 1, width: 8, heads: 4, kv_heads: 3}}", kExampleData}),
                      {"`kv_heads`, which must divide them, is 3"}));
}

TEST_F(Architecture, AVitKeepsTheNamesThatTransformersHasInMemory) {
  Must(Train({Download("vit"), kHub, kSynthetic}));
  ASSERT_TRUE(Saved().contains("vit.layers.0.attention.q_proj.weight"));
  EXPECT_TRUE(Near(Saved(), Must(LoadSafetensors("hub/model.safetensors")), 0));
}

TEST_F(Architecture, AJobThatContradictsItsWeightsIsRefused) {
  EXPECT_TRUE(Refused(Train({Download("timm"), kHub, kSynthetic, "model.vit.heads=12"}),
                      {"config.json", "num_heads is 3", "model.vit.heads is 12"}));
  EXPECT_TRUE(Refused(Train({Download("gpt2"), kHub, kSynthetic, "model.gpt2.norm_eps=0.5"}),
                      {"layer_norm_epsilon is 0.1", "model.gpt2.norm_eps is 0.5"}));
}

TEST_F(Architecture, ArithmeticThatTheModelLacksIsRefusedThoughTheWeightsFit) {
  const auto refuses = [&](const Overrides& job,
                           std::initializer_list<std::pair<const char*, const char*>> cases) {
    for (const auto& [fields, cause] : cases) {
      WriteBytes("hub/config.json", absl::StrCat("{", fields, "}"));
      EXPECT_TRUE(Refused(Train(job), {"model.weights", "config.json", cause})) << fields;
    }
  };
  refuses({Download("gpt2"), kHub, kSynthetic},
          {{R"("activation_function": "relu")", R"(activation_function is "relu")"},
           {R"("activation_function": "gelu")", R"(activation_function is "gelu")"},
           {R"("scale_attn_weights": false)", "scale_attn_weights is false"},
           {R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx is true"},
           {R"("tie_word_embeddings": false)", "tie_word_embeddings is false"},
           {R"("auto_map": {"AutoModel": "own.Model"})", "auto_map is an object"},
           {R"("layer_norm_epsilon": "small")", "layer_norm_epsilon must be a number"},
           {R"("model_type": "imagegpt")", R"(model_type is "imagegpt")"}});
  refuses(
      {Download("timm"), kHub, kSynthetic},
      {{R"("hidden_act": "gelu_new")", R"(hidden_act is "gelu_new")"},
       {R"("architecture": "vit_base_patch16_clip_quickgelu_224")", "model.vit does not implement"},
       {R"("architecture": "resnet18")", "model.vit does not implement"},
       {R"("architecture": "test_vit", "model_args": {"global_pool": "avg"})", R"(global_pool is "avg")"},
       {R"("architecture": "test_vit", "model_args": {"norm_layer": "rmsnorm"})", R"(has "norm_layer")"}});
  fs::remove_all("hub");
  Publish(3);
  refuses({kHub},
          {{R"("downsample_in_bottleneck": true)", "downsample_in_bottleneck is true"},
           {R"("architecture": "resnetblur18")", R"(architecture is "resnetblur18")"},
           {R"("architecture": "resnet18", "global_pool": "max")", R"(global_pool is "max")"},
           {R"("architecture": "resnet18", "model_args": {"output_stride": 8})", "output_stride is 8"},
           {R"("architecture": "resnet18", "model_args": {"act_layer": "silu"})", R"(act_layer is "silu")"}});
  WriteBytes("hub/config.json", R"({"architecture": "resnet18", "model_args": {"layers": [1, 1]}})");
  Must(Train({kHub}));
}

TEST_F(Architecture, TextIsNotTakenAsBytesForAFoldersOwnVocabulary) {
  WriteBytes("book.txt", "\1\2\3\4\1");
  Overrides job{Download("gpt2"), kHub, "data={train: {tokens: {path: book.txt}}, batch: 1}"};
  EXPECT_TRUE(Refused(Train(job), {"book.txt", "vocabulary of its own", "format: bytes"}));
  job.emplace_back("data.train.tokens.format=bytes");
  Must(Train(job));
}

TEST_F(FineTuning, ARunMustHaveRoomForItsDecay) {
  const std::string wsd = "optimizer.schedule={wsd: {decay_steps: 2}}";
  EXPECT_TRUE(Refused(Train({wsd, "steps=1"}), {"optimizer.schedule.wsd", "no room"}));
  Must(Train({wsd, "steps=3"}));
  EXPECT_TRUE(Mentions(ReadBytes("out/metrics.jsonl"), {R"("lr": 0.02)", R"("lr": 0.01)"}));
}

TEST_F(FineTuning, FrozenLayersKeepTheirRunningStatistics) {
  const Tensors start = Publish(3);
  Must(Train({kHub, "steps=2", "model.freeze=[bn1.*, layer1.*, layer2.0.bn1.weight]"}));
  for (const auto& [name, tensor] : Saved()) {
    const bool frozen =
        name.starts_with("bn1.") || name.starts_with("layer1.") || name == "layer2.0.bn1.weight";
    EXPECT_EQ(ValuesOf(tensor) == ValuesOf(start.at(name)), frozen) << name;
  }
}

}  // namespace
}  // namespace sluice::test
