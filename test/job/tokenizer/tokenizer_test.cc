#include "job/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using Ids = std::vector<int32_t>;
using Json = nlohmann::json;
using testing::ElementsAre;

std::string PathOf(std::string_view name) {
  return absl::StrCat("test/job/tokenizer/expected/", name, ".json");
}
Json Read(std::string_view name) { return Json::parse(ReadBytes(PathOf(name))); }
Tokenizer Load(const std::string& kind) { return Tokenizer::Load(PathOf(kind + ".tokenizer")).value(); }

// That kind's file, with the value at a JSON pointer replaced.
absl::StatusOr<Tokenizer> Changed(const std::string& kind, const std::string& pointer,
                                  std::string_view value) {
  Json file = Read(kind + ".tokenizer");
  file[Json::json_pointer(pointer)] = Json::parse(value);
  return Tokenizer::Parse(file.dump());
}

std::string Times(size_t count, std::string_view piece) {
  std::string text(piece);
  while (text.size() < count * piece.size()) text += text;
  return text.substr(0, count * piece.size());
}

class EachKind : public testing::TestWithParam<std::string> {
 protected:
  const Tokenizer tokenizer_ = Load(GetParam());
  const Json expected_ = Read(GetParam());
  const std::vector<std::string> texts_ = Read("texts");
};

INSTANTIATE_TEST_SUITE_P(Tokenizer, EachKind,
                         testing::Values("gpt2", "smollm", "prefix_space", "llama3", "qwen", "nemo", "llama2",
                                         "mistral", "metaspace", "unknowns", "bert", "bert_cased"),
                         [](const auto& info) { return info.param; });

TEST_P(EachKind, EncodesAsHuggingFaceDoesOnSeveralThreads) {
  const auto check = [&] {
    for (size_t i = 0; i < texts_.size(); ++i)
      EXPECT_EQ(tokenizer_.Encode(texts_[i]).value(), expected_["ids"][i].get<Ids>()) << texts_[i];
  };
  const std::jthread other(check);
  check();
  EXPECT_EQ(tokenizer_.Encode(texts_[4], false).value(), expected_["bare"].get<Ids>());
  EXPECT_EQ(tokenizer_.size(), expected_["size"].get<int64_t>());
}

TEST_P(EachKind, DecodesAsHuggingFaceDoes) {
  for (const Json& row : expected_["decodings"]) {
    EXPECT_EQ(tokenizer_.Decode(row[0].get<Ids>()), row[1].get<std::string>());
    EXPECT_EQ(tokenizer_.Decode(row[0].get<Ids>(), true), row[2].get<std::string>());
  }
  EXPECT_EQ(tokenizer_.Decode(Ids{-1, INT32_MAX, INT32_MIN}), "");
}

TEST_P(EachKind, StreamsWhatDecodeGives) {
  for (const std::string& text : texts_) {
    const Ids ids = tokenizer_.Encode(text).value();
    TextStream stream(tokenizer_, {});
    TextStream late(tokenizer_, std::span(ids).first(ids.size() / 2));
    std::string whole;
    for (size_t i = 0; i < ids.size(); ++i) {
      const std::string added = stream.Add(ids[i]);
      whole += added;
      ASSERT_EQ(tokenizer_.Encode(added).status(), absl::OkStatus());
      ASSERT_EQ(i < ids.size() / 2 ? added : late.Add(ids[i]), added);
    }
    EXPECT_EQ(whole + stream.Finish(), tokenizer_.Decode(ids, true));
  }
}

TEST(TextStream, HoldsBackAnUnfinishedCharacter) {
  for (const auto& [kind, unfinished] : {std::pair{"gpt2", "\uFFFD"}, {"llama2", "\uFFFD\uFFFD"}}) {
    const Tokenizer tokenizer = Load(kind);
    const Ids ids = tokenizer.Encode("x\U0005A6BB", false).value();
    const std::span bytes = std::span(ids).last(4);
    TextStream stream(tokenizer, std::span(ids).first(ids.size() - 3));
    EXPECT_EQ(stream.Add(bytes[1]), "");
    EXPECT_EQ(stream.Add(bytes[2]), "");
    EXPECT_EQ(stream.Add(bytes[3]), "\U0005A6BB");
    EXPECT_EQ(stream.Add(bytes[3]), "\uFFFD");
    EXPECT_EQ(stream.Add(bytes[0]), "");
    EXPECT_EQ(stream.Add(bytes[1]), "");
    EXPECT_EQ(stream.Add(bytes[0]), unfinished);
    EXPECT_EQ(stream.Add(bytes[1]), "");
    EXPECT_EQ(stream.Finish(), unfinished);
    EXPECT_EQ(stream.Finish(), "");
  }
}

TEST(Tokenizer, FindsTokensAsTheFileSpellsThem) {
  const Json file = Read("gpt2.tokenizer");
  const Tokenizer tokenizer = Load("gpt2");
  EXPECT_EQ(tokenizer.Find("Ġ"), file["model"]["vocab"]["Ġ"].get<int32_t>());
  for (const Json& token : file["added_tokens"])
    EXPECT_EQ(tokenizer.Find(token["content"].get<std::string>()), token["id"].get<int32_t>());
  EXPECT_EQ(tokenizer.Find(" "), std::nullopt);
}

TEST(Tokenizer, NeitherTruncatesNorPads) {
  const Ids ids = Load("bert").Encode("the quick brown fox").value();
  EXPECT_EQ(Changed("bert", "/truncation", R"({"max_length": 3})")->Encode("the quick brown fox").value(),
            ids);
  EXPECT_EQ(
      Changed("bert", "/padding", R"({"strategy": {"Fixed": 99}})")->Encode("the quick brown fox").value(),
      ids);
}

TEST(Tokenizer, GivesTheOffsetOfInvalidUtf8) {
  const Tokenizer tokenizer = Load("gpt2");
  for (const char* bad : {"\x80", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                          "\xF4\x90\x80\x80", "\xF5\x80\x80\x80", "\xE2\x82", "\xE2\x82x"}) {
    EXPECT_TRUE(Refuses(tokenizer.Encode(absl::StrCat("né", bad)).status(), {"not valid UTF-8 at byte 3"}));
  }
}

// Quadratic work would not end within the test's time.
TEST(Tokenizer, TakesLongRuns) {
  constexpr size_t kCount = 1 << 19;
  for (const char* kind : {"gpt2", "llama3", "nemo", "llama2"}) {
    const Tokenizer tokenizer = Load(kind);
    for (const char* piece : {"l", "A", " ", " \n"}) {
      const std::string text = Times(kCount, piece);
      EXPECT_TRUE(tokenizer.Decode(tokenizer.Encode(text, false).value()) == text) << kind << piece;
    }
  }
  const Tokenizer qwen = Load("qwen");
  EXPECT_TRUE(qwen.Decode(qwen.Encode("q" + Times(kCount, "\u0307\u0323")).value()) ==
              "q" + Times(kCount, "\u0323") + Times(kCount, "\u0307"));
  EXPECT_THAT(Load("bert").Encode(Times(kCount, "a"), false).value(), ElementsAre(0));
  // The last added token is two line breaks.
  EXPECT_EQ(Changed("gpt2", "/added_tokens/8/rstrip", "true")->Encode(Times(kCount, "\n\n"))->size(), kCount);
}

TEST(Tokenizer, RefusesByNameWhatItLacks) {
  const struct {
    const char *kind, *pointer, *value, *words;
  } cases[] = {
      {"gpt2", "/model", R"({"type": "Unigram", "vocab": [["a", -1.5]]})",
       R"(model.type is "Unigram", which is not)"},
      {"gpt2", "/model/dropout", "0.1", "model.dropout is 0.1"},
      {"gpt2", "/model/end_of_word_suffix", R"("</w>")", R"(model.end_of_word_suffix is "</w>")"},
      {"gpt2", "/model/continuing_subword_prefix", R"("##")", "model.continuing_subword_prefix"},
      {"gpt2", "/model/novel", "1", R"(model has the unknown key "novel")"},
      {"gpt2", "/version", R"("2.0")", R"(version is "2.0")"},
      {"gpt2", "/normalizer", R"({"type": "NFKC"})", R"(normalizer.type is "NFKC")"},
      {"gpt2", "/pre_tokenizer/type", R"("Whitespace")", R"(pre_tokenizer.type is "Whitespace")"},
      {"gpt2", "/post_processor/type", R"("RobertaProcessing")",
       R"(post_processor.type is "RobertaProcessing")"},
      {"gpt2", "/decoder/type", R"("CTC")", R"(decoder.type is "CTC")"},
      {"qwen", "/pre_tokenizer/pretokenizers/0/pattern/Regex", R"("(a+)+b")", R"(pattern.Regex is "(a+)+b")"},
      {"qwen", "/pre_tokenizer/pretokenizers/0/pattern", R"({"String": " "})", "pattern is a String"},
      {"qwen", "/pre_tokenizer/pretokenizers/0/behavior", R"("Removed")", R"([0].behavior is "Removed")"},
      {"qwen", "/pre_tokenizer/pretokenizers/0/invert", "true", "[0].invert is true"},
      {"qwen", "/pre_tokenizer/pretokenizers/2", R"({"type": "ByteLevel"})",
       R"([2] is a second "ByteLevel")"},
      {"llama2", "/normalizer/normalizers/1/pattern", R"({"Regex": " +"})", "pattern is a Regex"},
      {"llama2", "/normalizer/normalizers/1/content", R"("ab")",
       R"(content must be one character, but is "ab")"},
      {"llama2", "/decoder/decoders/3/stop", "1", "decoders[3].stop is 1"},
      {"metaspace", "/decoder/decoders/2", R"({"type": "Strip"})", "then Fuse, then Strip"},
      {"mistral", "/pre_tokenizer/prepend_scheme", R"("last")", R"(prepend_scheme is "last")"},
  };
  for (const auto& [kind, pointer, value, words] : cases)
    EXPECT_TRUE(Refuses(Changed(kind, pointer, value).status(), {words}));
}

TEST(Tokenizer, RefusesAFileThatIsWrong) {
  const struct {
    const char *pointer, *value, *words;
  } cases[] = {
      {"", "[]", "the file must be an object, but is a list"},
      {"/model", "null", "model must be an object, but is missing"},
      {"/model/vocab/a", "-1", R"(model.vocab must give "a" a whole number)"},
      {"/model/vocab/a", "0", R"(gives the id 0 to both "<unk>" and "a")"},
      {"/model/vocab/a", "70000", "may leave only 65536 ids unused"},
      {"/model/merges/2", R"(["a"])", "model.merges[2] must be two tokens"},
      {"/model/merges/2", R"("a b c")", "model.merges[2] must be two tokens"},
      {"/model/merges/2", R"(["<s>", "a"])", R"(model.merges needs "<s>a" for merge 2)"},
      {"/model/unk_token", R"("<?>")", R"(model.unk_token is "<?>", which is not in the vocabulary)"},
      {"/model/fuse_unk", "1", "model.fuse_unk must be true or false, but is 1"},
      {"/added_tokens/1/id", "7",
       R"(added_tokens[1] gives "<s>" the id 7, but the tokens before it make that 1)"},
      {"/added_tokens/1/content", R"("<unk>")", R"(added_tokens[1] repeats "<unk>")"},
      {"/added_tokens/1/content", R"("")", "must have 1 to 1024 bytes, but has 0"},
      {"/post_processor/special_tokens/<s>/ids/0", "9999", "<s>.ids[0] must be a whole number from 0 to"},
      {"/post_processor/single", "[]", "must have the text once, not 0 times"},
  };
  for (const auto& [pointer, value, words] : cases)
    EXPECT_TRUE(Refuses(Changed("llama2", pointer, value).status(), {words}));
  EXPECT_TRUE(Refuses(Tokenizer::Parse(R"({"model": ?})").status(), {"not valid JSON at byte 10"}));
  EXPECT_TRUE(Refuses(Tokenizer::Parse(R"({"model": 1, "model": 2})").status(), {R"(key "model" twice)"}));
  EXPECT_TRUE(Refuses(Tokenizer::Load(PathOf("texts")).status(), {"texts.json: the file must be"}));
}

TEST(Tokenizer, RefusesWhatIsPastItsLimits) {
  const std::string long_token = Times(1025, "x");
  EXPECT_TRUE(Refuses(Tokenizer::Parse(Times(17, "[")).status(), {"more than 16 levels"}));
  EXPECT_TRUE(Refuses(Changed("bert", "/model/vocab/" + long_token, "999").status(), {"1025 bytes"}));
  EXPECT_TRUE(
      Refuses(Changed("bert", "/added_tokens/3/content", Json(long_token).dump()).status(), {"has 1025"}));
  EXPECT_TRUE(
      Refuses(Changed("llama2", "/post_processor/special_tokens/<s>/ids", Json(Ids(256)).dump()).status(),
              {"more than 256 tokens"}));
  const std::string huge((1 << 28) + 1, ' ');
  EXPECT_TRUE(Refuses(Load("gpt2").Encode(huge).status(), {"may have 268435456"}));
}

}  // namespace
}  // namespace sluice
