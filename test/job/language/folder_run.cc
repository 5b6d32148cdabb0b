#include "test/job/language/folder_run.h"

#include <filesystem>

#include "absl/strings/substitute.h"

namespace sluice::test {
namespace {

void ExpectLosses(const Tensor& expected) {
  const Rows rows = RowsWith("out", "loss");
  ASSERT_EQ(rows.size(), expected.size());
  for (int64_t step = 0; step < expected.size(); ++step)
    EXPECT_NEAR(rows[step]["loss"], expected.At(step), 2e-5) << step;
}

// GPT-2's file has its tied head under both names.
Tensors WeightsIn(const std::string& path, const std::string& name) {
  Tensors weights = Must(LoadSafetensors(path));
  if (name == "gpt2") weights.erase("lm_head.weight");
  return weights;
}

}  // namespace

void FolderRun::SetUp() {
  Recipe::SetUp();
  std::filesystem::create_directory_symlink(start() + "/test/job/language/folders", "folders");
  Keys names = kDecoders;
  names.emplace_back("bert");
  for (const std::string& name : names) {
    WriteBytes(name + ".yaml", absl::Substitute(R"(
model: {weights: folders/$0, dropout: 0}
data: {train: {tensors: {path: folders/$1.safetensors}}, batch: 4}
optimizer: {sgd: {lr: 0.1}}
steps: 3
device: cpu
threads: 1
)",
                                                name, name == "bert" ? "labelled" : "packed"));
  }
}

void FolderRun::ExpectTuning(const std::string& name, const Keys& keys, int ranks) {
  SCOPED_TRACE(name);
  Keys all = keys;
  all.emplace_back("model.dtype=f32");
  ASSERT_EQ(Run(name, all, ranks), absl::OkStatus());
  ExpectLosses(Expected(name).at("loss"));
  EXPECT_TRUE(Near(WeightsIn("out/model.safetensors", name), Below(Expected(name), "model/"), 2e-5));
}

void FolderRun::ExpectLora(const std::string& name, Keys keys, int ranks) {
  SCOPED_TRACE(name);
  const Tensors expected = Expected(name);
  Tensors first = Must(LoadSafetensors("folders/" + name + "/model.safetensors"));
  first.merge(Below(expected, "lora_first/"));
  WriteBytes("first/config.json", ReadBytes("folders/" + name + "/config.json"));
  Must(SaveSafetensors("first/model.safetensors", first));
  keys.insert(keys.end(), {"model.weights=first", "model.lora={rank: 2, alpha: 6}"});
  const bool narrow = name == "qwen2";
  if (narrow)
    keys.insert(keys.end(), {"model.lora.targets=[q_proj, 'self_attn.o*', down_proj]", "model.dtype=bf16"});
  ASSERT_EQ(Run(name, keys, ranks), absl::OkStatus());
  ExpectLosses(expected.at("lora_loss"));
  EXPECT_TRUE(Near(Must(LoadSafetensors("out/adapter/adapter_model.safetensors")),
                   Below(expected, "adapter/"), 2e-5));
  Tensors merged = WeightsIn("out/model.safetensors", name);
  for (auto& [key, weight] : merged) {
    EXPECT_EQ(weight.dtype(), narrow ? DType::kBF16 : DType::kF32);
    weight = weight.Cast(DType::kF32);
  }
  EXPECT_TRUE(Near(merged, Below(expected, "merged/"), narrow ? 0x1p-8 : 2e-5));
}

void CopyWithTokenizer(const std::string& from, const std::string& to) {
  for (const std::string file : {"/config.json", "/model.safetensors"})
    WriteBytes(to + file, ReadBytes(from + file));
  nlohmann::json tokenizer = nlohmann::json::parse(
      R"({"pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": false},
      "model": {"type": "WordPiece", "unk_token": "a", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9}})");
  for (char letter = 'a'; letter <= 'x'; ++letter)
    tokenizer["model"]["vocab"][std::string(1, letter)] = letter - 'a';
  WriteBytes(to + "/tokenizer.json", tokenizer.dump());
  WriteBytes(to + "/tokenizer_config.json", R"({"eos_token": "x", "pad_token": "a"})");
  WriteBytes(to + "/chat_template.jinja",
             "{% for m in messages %}{{ 'u' if m.role == 'user' else 'v' }} {{ m.content }} x {% endfor %}{{ "
             "'v ' if add_generation_prompt }}");
}

std::vector<Generator::Ids> TextsIn(const Tensor& rows) {
  std::vector<Generator::Ids> texts(rows.shape()[0]);
  for (int64_t i = 0; i < rows.size(); ++i)
    texts[i / rows.shape()[1]].push_back(static_cast<int32_t>(rows.At(i)));
  return texts;
}

void FolderRun::ExpectGreedyText(const std::string& name, const Keys& keys, int ranks) {
  const std::vector<Generator::Ids> expected = TextsIn(Expected(name).at("greedy"));
  OnRanks(ranks, [&](const Cluster& cluster) {
    Generator generator = Must(Generator::Load("folders/" + name, keys, cluster));
    EXPECT_EQ(Must(generator.Continue(Prompts(), {.max_tokens = 10})), expected) << name;
  });
}

}  // namespace sluice::test
