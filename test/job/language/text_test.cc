// Text in and text out.
#include <filesystem>

#include "absl/strings/substitute.h"
#include "test/job/language/folder_run.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

class TextRun : public FolderRun {
 protected:
  void SetUp() override {
    FolderRun::SetUp();
    std::string chats;
    for (const char* pair : {"bc", "de", "fg", "hi", "jk"})
      absl::SubstituteAndAppend(
          &chats,
          R"({"messages": [{"role": "user", "content": "$0"}, {"role": "assistant", "content": "$1"}]})"
          "\n",
          pair[0], pair[1]);
    WriteBytes("chats/all.jsonl", chats);
    WriteBytes("book.txt", "b c d e f g h i j k l m n o p q r s t");
  }

  static std::string PrintedBy(const std::function<absl::Status()>& command) {
    testing::internal::CaptureStdout();
    const absl::Status status = command();
    const std::string printed = testing::internal::GetCapturedStdout();
    Must(status);
    return printed;
  }

  static std::string Generated(const std::string& model, const GenerateOptions& options) {
    return PrintedBy([&] { return GenerateText({model, {"device=cpu", "threads=1"}}, options, {}); });
  }
};

TEST_F(TextRun, PackingChangesNeitherTheLossNorTheCount) {
  for (const std::string name : {"mistral", "gpt2"}) {
    CopyWithTokenizer("folders/" + name, "hub");
    // Two tokens of each answer, and all of the book's but the first, with its end.
    for (const auto& [source, count] : {std::pair("{chat: {path: chats, length: 13}}", 10),
                                        {"{text: {path: [book.txt], length: 7}}", 19}}) {
      std::vector<double> losses;
      for (const char* pack : {"true", "false"}) {
        Must(Run(name, {"model.weights=hub", "steps=1",
                        absl::Substitute("data={train: $0, eval: $0, batch: 8, drop_last: false, pack: $1}",
                                         source, pack)}));
        const nlohmann::json row = RowsWith("out", "eval_loss").at(0);
        EXPECT_EQ(row["count"], count);
        losses.push_back(row["eval_loss"]);
      }
      EXPECT_NEAR(losses[0], losses[1], 1e-5) << name << source;
    }
  }
}

TEST_F(TextRun, ChatsTrainResumeOnOtherRanksAndShowInTheAnswers) {
  CopyWithTokenizer("folders/qwen3", "hub");
  WriteBytes("hub/generation_config.json", R"({"eos_token_id": 23})");
  const auto train = [&](const char* steps, int ranks, bool resume) {
    Must(Run("qwen3",
             {"model.weights=hub",
              "data={train: {chat: {path: 'chats/*.jsonl', length: 12}}, batch: 2, drop_last: false}",
              "optimizer={adam: {lr: 0.01}}", steps},
             ranks, resume));
    return Must(LoadSafetensors("out/model.safetensors"));
  };
  const Tensors whole = train("steps=5", 1, false);
  EXPECT_TRUE(Mentions(printed(), {"data.train: 5 documents in 3 rows"}));
  train("steps=3", 1, false);
  std::filesystem::remove_all("hub");
  EXPECT_TRUE(Near(train("steps=5", 2, true), whole, 1e-4));
  train("steps=300", 1, true);
  EXPECT_EQ(Generated("out", {.prompts = {"d"}, .chat = true}), " e\n");
  EXPECT_EQ(Generated("out", {.prompts = {"u b x v", "u j x v"}}), "\" c\"\n\" k\"\n");

  const auto preview = [] {
    return PreviewJob({"out/job.yaml", {"model.weights=out"}}, /*evaluation=*/false, "preview.png");
  };
  EXPECT_TRUE(Mentions(PrintedBy(preview), {"u d x v[[e x]]"}));
  const auto bench = [] {
    return BenchGeneration({"out"}, {.sampling = {.max_tokens = 3}, .prompt_tokens = 5}, {});
  };
  EXPECT_TRUE(Mentions(PrintedBy(bench), {"\"prompt_tokens_per_s\":", "\"tokens_per_s\":"}));
}

TEST_F(TextRun, LabelsTrainAClassifierAndNameItsClasses) {
  CopyWithTokenizer("folders/bert", "hub");
  WriteBytes("labelled.jsonl", R"({"text": "b c d", "label": "low"}
{"text": "s", "label": "high"}
{"text": "c", "label": "low"}
{"text": "t s t u", "label": "high"})");
  Must(Run("bert", {"model.weights=hub", "steps=60", "optimizer={adam: {lr: 0.01}}",
                    "data={train: &all {text: {path: labelled.jsonl, length: 6}}, eval: *all, batch: 4}"}));
  const nlohmann::json row = RowsWith("out", "eval_loss").at(0);
  EXPECT_EQ(row["accuracy"], 1);
  EXPECT_FALSE(row.contains("perplexity"));
  EXPECT_EQ(nlohmann::json::parse(ReadBytes("out/config.json"))["id2label"],
            nlohmann::json::parse(R"({"0": "high", "1": "low"})"));
}

TEST_F(TextRun, NeedsATokenizerAndALength) {
  EXPECT_TRUE(Refused(Run("llama", {"data.train={text: {path: book.txt, length: 4}}"}), {"tokenizer.json"}));
  CopyWithTokenizer("folders/llama", "hub");
  EXPECT_TRUE(Refused(Run("llama", {"model.tokenizer=hub", "data.train={text: {path: book.txt}}"}),
                      {"missing key \"length\""}));
  Must(Run("llama", {"model.tokenizer=hub", "data.train={text: {path: book.txt, length: 4}}"}));
}

TEST_F(TextRun, AModelFromScratchKnowsWhereATextEndsOrThatItReadsBytes) {
  CopyWithTokenizer("folders/llama", "hub");
  const std::string model = "model={gpt2: {layers: 1, heads: 1, width: 4, context: 4, vocab: 128}}";
  Must(Run("gpt2", {model, "model.tokenizer=hub", "data.train={text: {path: book.txt}}"}));
  EXPECT_EQ(nlohmann::json::parse(ReadBytes("out/config.json"))["eos_token_id"], 23);
  Must(Run("gpt2", {model, "data.train={tokens: {path: book.txt}}"}));
  std::filesystem::rename("out", "bytes");
  Must(Run("gpt2", {"model={weights: bytes}", "data.train={tokens: {path: book.txt}}"}));
}

}  // namespace
}  // namespace sluice::test
