#include <cmath>
#include <filesystem>

#include "job/generate/sampler.h"
#include "test/job/language/folder_run.h"

namespace sluice::test {
namespace {

const Keys kOnCpu{"device=cpu", "threads=1"};

TEST_F(FolderRun, GreedyTextIsTransformers) {
  for (const std::string& name : kDecoders) {
    for (const int ranks : {1, 2}) ExpectGreedyText(name, kOnCpu, ranks);
  }
}

TEST_F(FolderRun, APromptsTextDoesNotDependOnTheOthers) {
  const std::vector<Generator::Ids> expected = TextsIn(Expected("mistral").at("penalised"));
  Generator generator = Must(Generator::Load("folders/mistral", kOnCpu));
  const Sampling sampling{.max_tokens = 10, .repetition_penalty = 1.5};
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_EQ(Must(generator.Continue({Prompts()[i]}, sampling)).at(0), expected[i]);
  // More than fit in one batch, and in one piece.
  std::vector<Generator::Ids> prompts(35);
  for (size_t i = 0; i < prompts.size(); ++i) prompts[i] = Prompts()[i % 3];
  prompts[1].assign(50, 4);
  std::vector<Generator::Ids> streamed(prompts.size());
  const std::vector<Generator::Ids> texts =
      Must(generator.Continue(prompts, sampling, [&](size_t i, int32_t id) { streamed[i].push_back(id); }));
  EXPECT_EQ(streamed, texts);
  for (size_t i = 2; i < texts.size(); ++i) EXPECT_EQ(texts[i], expected[i % 3]) << i;
  EXPECT_EQ(texts[1], Must(generator.Continue({prompts[1]}, sampling)).at(0));
}

TEST_F(FolderRun, GenerationStopsAtTheFoldersLastTokenAndWithinItsContext) {
  std::vector<Generator::Ids> expected = TextsIn(Expected("llama").at("greedy"));
  const int32_t last = expected[1][3];
  for (Generator::Ids& text : expected) text.erase(std::ranges::find(text, last), text.end());
  for (const std::string file : {"config.json", "model.safetensors"})
    WriteBytes("own/" + file, ReadBytes("folders/llama/" + file));
  WriteBytes("own/generation_config.json", nlohmann::json{{"eos_token_id", {99, last}}}.dump());
  Generator generator = Must(Generator::Load("own", kOnCpu));
  EXPECT_EQ(Must(generator.Continue(Prompts(), {.max_tokens = 10})), expected);
  EXPECT_TRUE(Refused(generator.Continue({Generator::Ids(65)}).status(),
                      {"prompt 1 has 65 tokens", "context is 64"}));
  EXPECT_EQ(Must(generator.Continue({Generator::Ids(60)}, {.stops = false})).at(0).size(), 4);
  EXPECT_TRUE(Refused(generator.Continue({Generator::Ids(60)}, {.max_tokens = 5}).status(),
                      {"max_tokens is 5", "context is 64"}));
  EXPECT_TRUE(Refused(generator.Continue({{1}, {}}).status(), {"prompt 2 has no tokens"}));
  EXPECT_TRUE(Refused(generator.Continue({{24}}).status(), {"24"}));
  EXPECT_TRUE(Refused(generator.Continue({{1}}, {.top_p = 0}).status(), {"top_p is 0"}));
  EXPECT_TRUE(Refused(generator.Generate({"text"}).status(), {"tokenizer.json"}));
  EXPECT_TRUE(Refused(Generator::Load("folders/bert").status(), {"only llama and gpt2"}));
}

TEST(SamplerTest, DrawsFromWhatTemperatureTopKAndTopPLeave) {
  const auto expect_shares = [](Sampling sampling, const char* config, const std::vector<double>& expected) {
    constexpr int kDraws = 8000;
    Sampler sampler = Must(Sampler::Of(sampling, nlohmann::json::parse(config)));
    std::vector<double> shares(4);
    for (int draw = 0; draw < kDraws; ++draw) {
      std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
      const std::vector<int32_t> text(draw % 50);
      shares[Must(sampler.Choose(logits, draw / 50, text))] += 1.0 / kDraws;
    }
    for (size_t id = 0; id < shares.size(); ++id)
      EXPECT_NEAR(shares[id], expected[id], expected[id] == 0 ? 0 : 0.02) << config << id;
  };
  expect_shares({}, R"({"temperature": 0.5})", {0, 1, 0, 0});
  expect_shares({.temperature = 1}, "{}", {0.1, 0.4, 0.2, 0.3});
  expect_shares({}, R"({"do_sample": true, "temperature": 0.5})", {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0});
  expect_shares({.temperature = 0}, R"({"do_sample": true})", {0, 1, 0, 0});
  expect_shares({.top_k = 2}, "{}", {0, 4 / 7.0, 0, 3 / 7.0});
  expect_shares({.top_p = 0.75}, "{}", {0, 4 / 9.0, 2 / 9.0, 3 / 9.0});
  expect_shares({.top_k = 3, .top_p = 0.75}, "{}", {0, 4 / 7.0, 0, 3 / 7.0});
  EXPECT_TRUE(Refused(Sampler::Of({}, {{"num_beams", 4}}).status(), {"num_beams"}));
}

}  // namespace
}  // namespace sluice::test
