// Training from pretrained weights: the classes, the head, and Hugging Face's folders.
#include <chrono>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/io/safetensors_file.h"
#include "test/job/finetuning/fixture.h"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;

constexpr char kTimmConfig[] = R"({"pretrained_cfg": {"input_size": [3, 8, 8], "interpolation": "bicubic",
    "crop_pct": 0.75, "mean": [0.25, 0.5, 0.75], "std": [0.1, 0.2, 0.3]}})";

Metadata SavedMetadata() { return Must(SafetensorsFile::Open("out/model.safetensors")).metadata; }

TEST_F(FineTuning, TheFolderGivesTheClassCount) {
  Must(Train({kVit}));
  EXPECT_EQ(Saved().at("head.weight").shape(), (Shape{3, 8}));
  Must(Train());
  EXPECT_EQ(Saved().at("fc.weight").shape(), (Shape{3, 8}));
  EXPECT_EQ(SavedMetadata().at("class_names"), R"(["blue","green","red"])");
  EXPECT_EQ(SavedMetadata().at("format"), "pt");
  EXPECT_TRUE(Mentions(ReadBytes("out/job.yaml"), {"classes: 3"}));
  Must(RunJob({"out/job.yaml"}, {.folder = "again"}, {}));
  EXPECT_EQ(ReadBytes("again/model.safetensors"), ReadBytes("out/model.safetensors"));
}

TEST_F(FineTuning, AGivenCountMayBeLargerButNotSmaller) {
  Must(Train({"model.resnet.classes=5"}));
  EXPECT_EQ(Saved().at("fc.bias").shape(), Shape{5});
  EXPECT_TRUE(Refused(Train({"model.resnet.classes=2"}), {"model.resnet.classes", "2 outputs", "3 classes"}));
  EXPECT_TRUE(Refused(Train({"model={mlp: {widths: [192, 2]}}"}), {"model.mlp", "2 outputs", "3 classes"}));
}

TEST_F(FineTuning, AHeadOfAnotherSizeIsReplacedByAFreshOne) {
  for (const bool vit : {false, true}) {
    Overrides job = vit ? Overrides{kVit} : Overrides();
    const std::string head = vit ? "head" : "fc";
    Tensors expected = Publish(7, job);
    Tensors wrapped;
    for (const auto& [name, tensor] : expected) wrapped["module." + name] = tensor;
    Must(SaveSafetensors("hub/model.safetensors", wrapped));
    Must(Train(job));
    for (const std::string& name : {head + ".weight", head + ".bias"}) expected[name] = Saved().at(name);
    job.emplace_back(kHub);
    Must(Train(job));
    EXPECT_TRUE(Mentions(out_, {"has 7 classes, so " + head + " is replaced by a fresh one of 3"}));
    EXPECT_TRUE(Near(Saved(), expected, 0));
  }
}

TEST_F(FineTuning, ShardedRanksGetTheSameFreshHead) {
  Publish(7);
  Must(Train({kHub}));
  OnRanks(2, [](const Cluster& cluster) {
    Must(RunJob({"job.yaml", {kHub, "parallel.shard=parameters"}}, {.folder = "two"}, cluster));
  });
  EXPECT_TRUE(Near(Must(LoadSafetensors("two/model.safetensors")), Saved(), 0));
}

TEST_F(FineTuning, EveryOtherMismatchIsAnError) {
  Tensors weights = Publish(7);
  weights["fc.weight"] = Tensor(DType::kF32, {7, 9});
  weights.erase("bn1.bias");
  Must(SaveSafetensors("hub/model.safetensors", weights));
  EXPECT_TRUE(Refused(Train({kHub}), {"model.weights", "missing: bn1.bias", "fc.weight is f32[7,9]"}));
}

TEST_F(FineTuning, AHeadThatIsKeptForOtherClassesGetsAWarning) {
  Must(Train({}, {.folder = "first"}));
  Must(Train({"model.weights=first"}));
  EXPECT_EQ(out_.find("head"), std::string::npos) << out_;
  fs::rename("photos/green", "photos/lime");
  Must(Train({"model.weights=first"}));
  EXPECT_TRUE(Mentions(out_, {"warning", R"(class 1 is "green" there and "lime" here)"}));
}

TEST_F(FineTuning, ARunNeverReplacesTheFolderThatItStartsFrom) {
  Must(Train());
  EXPECT_TRUE(Refused(Train({kTrained}), {"would delete its own input"}));
}

TEST_F(FineTuning, NamesThatAreNotUtf8AreSavedWithEscapes) {
  fs::rename("photos/red", "photos/r\xF6t");
  fs::rename("photos/green", "photos/grün");
  Must(Train());
  EXPECT_EQ(SavedMetadata().at("class_names"), R"(["blue","grün","r\\xf6t"])");
  Must(Train({kTrained}, {.folder = "next"}));
  EXPECT_EQ(out_.find("warning"), std::string::npos) << out_;
}

TEST_F(FineTuning, AFolderGivesItsMeanAndDeviationAndNamesItsOtherKeys) {
  Publish(3);
  Must(Train({"model.weights=hub", "steps=1", "data.image.mean=[0.25, 0.5, 0.75]",
              "data.image.std=[0.1, 0.2, 0.3]"}));
  const Tensors expected = Saved();
  WriteBytes("hub/config.json", kTimmConfig);
  Must(Train({kHub, "steps=1"}));
  EXPECT_TRUE(Near(Saved(), expected, 0));
  EXPECT_TRUE(Mentions(out_, {"data.image: {resize: 10, interpolation: bicubic}"}));
  Must(Train({kHub, "data.image={size: 8, resize: 10, interpolation: bicubic, mean: [0.5]}"}));
  EXPECT_EQ(out_.find("data.image"), std::string::npos) << out_;
  EXPECT_TRUE(Mentions(SavedMetadata().at("preprocessing"), {"[0.5,0.5,0.5]", "[0.1,0.2,0.3]"}));
}

TEST_F(FineTuning, AResumedRunNeedsNoWeights) {
  Publish(7);
  WriteBytes("hub/config.json", kTimmConfig);
  Must(Train({kHub, "steps=4"}, {.folder = "whole"}));
  Must(Train({kHub, "steps=2", "checkpoint.every=2"}));
  fs::remove_all("hub");
  Must(Train({kHub, "steps=4"}, {.folder = "out", .resume = true}));
  EXPECT_EQ(ReadBytes("out/model.safetensors"), ReadBytes("whole/model.safetensors"));
}

TEST_F(FineTuning, WithoutAFolderTheWeightsGiveTheCountEvenOnceTheyHaveGone) {
  Publish(7);
  const std::string synthetic = "data={train: {synthetic: {shape: [3, 8, 8]}}, batch: 2}";
  Must(Train({kHub, synthetic, "steps=1", "checkpoint.every=1"}));
  fs::remove_all("hub");
  Must(Train({kHub, synthetic, "steps=2"}, {.folder = "out", .resume = true}));
  EXPECT_EQ(Saved().at("fc.bias").shape(), Shape{7});
}

TEST_F(FineTuning, ACacheSnapshotOfShardsLoads) {
  const Tensors weights = Publish(3);
  std::array<Tensors, 2> shards;
  std::string places;
  for (const auto& [name, tensor] : weights) {
    const int shard = name.starts_with("fc") ? 1 : 0;
    shards[shard][name] = tensor;
    places += absl::StrCat(places.empty() ? "\"" : ",\"", name, "\": \"", shard, ".safetensors\"");
  }
  WriteBytes("cache/blobs/index", "{\"weight_map\": {" + places + "}}");
  fs::create_directories("cache/snapshots/a");
  fs::create_symlink("../../blobs/index", "cache/snapshots/a/model.safetensors.index.json");
  for (const int shard : {0, 1}) {
    Must(SaveSafetensors(absl::StrCat("cache/blobs/", shard), shards[shard]));
    fs::create_symlink(absl::StrCat("../../blobs/", shard),
                       absl::StrCat("cache/snapshots/a/", shard, ".safetensors"));
  }
  Must(Train({"model.weights=cache/snapshots/a"}));
  EXPECT_TRUE(Near(Saved(), weights, 0));
  EXPECT_TRUE(Refused(Train({"model.weights=cache"}), {"snapshots"}));
}

TEST_F(FineTuning, AFolderThatCannotServeSaysWhy) {
  WriteBytes("pickled/pytorch_model.bin", "PK");
  EXPECT_TRUE(Refused(Train({"model.weights=pickled"}), {"model.weights", "pytorch_model.bin", "convert"}));
  WriteBytes("cloned/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_TRUE(Refused(Train({"model.weights=cloned"}), {"starts with \"version "}));
  Publish(3, {kVit});
  for (const auto& [config, message] :
       {std::pair("{", "config.json is not a JSON object"),
        {R"({"pretrained_cfg": {"std": [0, 1, 1]}})", "std must be"},
        {R"({"pretrained_cfg": {"mean": [0, 1]}})", "1 or 3 values"},
        {R"({"model_type": "vit", "num_attention_heads": 4})", "num_attention_heads is 4"}}) {
    WriteBytes("hub/config.json", config);
    EXPECT_TRUE(Refused(Train({kVit, kHub}), {"model.weights", message}));
  }
}

// check_pretrained.py checks the whole mapping against transformers itself.
TEST_F(FineTuning, TransformersResNetLoadsAndKeepsItsNames) {
  const Tensors ours = Publish(3);
  Tensors theirs;
  for (const auto& [name, tensor] : ours) {
    const bool stem = !name.starts_with("layer");
    theirs[absl::StrReplaceAll(
        name, {{"layer1.0.", "resnet.encoder.stages.0.layers.0."},
               {"layer2.0.", "resnet.encoder.stages.1.layers.0."},
               {"conv1", stem ? "resnet.embedder.embedder.convolution" : "layer.0.convolution"},
               {"bn1", stem ? "resnet.embedder.embedder.normalization" : "layer.0.normalization"},
               {"conv2", "layer.1.convolution"},
               {"bn2", "layer.1.normalization"},
               {"downsample.0", "shortcut.convolution"},
               {"downsample.1", "shortcut.normalization"},
               {"fc", "classifier.1"}})] = tensor;
  }
  Must(Infer("photos", {kHub}));
  const Tensors expected = Logits();
  Must(SaveSafetensors("hub/model.safetensors", theirs));
  Must(Infer("photos", {kHub}));
  EXPECT_TRUE(Near(Logits(), expected, 0));
  Must(Train({kHub}));
  EXPECT_TRUE(Near(Saved(), theirs, 0));
  Must(Train({kHub, "model.resnet.classes=4"}));
  EXPECT_EQ(Saved().at("classifier.1.bias").shape(), Shape{4});
}

TEST_F(FineTuning, TransformersVitHasItsQueriesKeysAndValuesApart) {
  Tensors theirs;
  for (const auto& [name, tensor] : Publish(3, {kVit})) {
    const std::string renamed =
        absl::StrReplaceAll(name, {{"cls_token", "vit.embeddings.cls_token"},
                                   {"pos_embed", "vit.embeddings.position_embeddings"},
                                   {"patch_embed.proj", "vit.embeddings.patch_embeddings.projection"},
                                   {"blocks", "vit.encoder.layer"},
                                   {"norm1", "layernorm_before"},
                                   {"norm2", "layernorm_after"},
                                   {"attn.qkv", "attention.attention.qkv"},
                                   {"attn.proj", "attention.output.dense"},
                                   {"mlp.fc1", "intermediate.dense"},
                                   {"mlp.fc2", "output.dense"},
                                   {"norm.", "vit.layernorm."},
                                   {"head", "classifier"}});
    if (name.find("qkv") == std::string::npos) {
      theirs[renamed] = tensor;
      continue;
    }
    Shape shape = tensor.shape();
    shape[0] /= 3;
    const float* next = tensor.values<float>().data();
    for (const char* part : {"query", "key", "value"}) {
      theirs[absl::StrReplaceAll(renamed, {{"qkv", part}})] =
          Tensor::Of(shape, std::vector(next, next + ElementCount(shape)));
      next += ElementCount(shape);
    }
  }
  Must(Infer("photos", {kVit, kHub}));
  const Tensors expected = Logits();
  Must(SaveSafetensors("hub/model.safetensors", theirs));
  Must(Infer("photos", {kVit, kHub}));
  EXPECT_TRUE(Near(Logits(), expected, 0));
  Must(Train({kVit, kHub}));
  EXPECT_TRUE(Near(Saved(), theirs, 0));
  theirs.erase("vit.encoder.layer.0.attention.attention.key.bias");
  Must(SaveSafetensors("hub/model.safetensors", theirs));
  EXPECT_TRUE(Refused(Train({kVit, kHub}), {"key.bias is missing"}));
}

using WeightsInUse = ScratchTest;

TEST_F(WeightsInUse, MayBeReplacedButNotRewritten) {
  const Tensors tensors{{"w", Noise("w", {4})}};
  Must(SaveSafetensors("w.st", tensors));
  const checkpoint::MappedWeights replaced = Must(checkpoint::MappedWeights::Open("w.st"));
  Must(SaveSafetensors("w.st", tensors));
  EXPECT_EQ(replaced.CheckUnchanged(), absl::OkStatus());

  fs::last_write_time("w.st", fs::last_write_time("w.st") - std::chrono::hours(1));
  const checkpoint::MappedWeights rewritten = Must(checkpoint::MappedWeights::Open("w.st"));
  std::fstream("w.st", std::ios::in | std::ios::out | std::ios::ate).seekp(-1, std::ios::end).put(0);
  EXPECT_TRUE(Refused(rewritten.CheckUnchanged(), {"w.st changed while in use"}));
}

}  // namespace
}  // namespace sluice::test
