#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <random>

#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "job/data/sources/stock_source.h"
#include "job/nn/losses.h"
#include "job/tokenizer.h"
#include "nlohmann/json.hpp"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using Ids = std::vector<int64_t>;
using Json = nlohmann::json;

constexpr int64_t kBos = 1;
constexpr int64_t kEos = 2;
constexpr int64_t kPad = 3;

absl::StatusOr<std::map<std::string, Ids>> ReadAll(const Source& source, DType dtype = DType::kI64) {
  Ids samples(source.samples());
  std::iota(samples.begin(), samples.end(), 0);
  Tensors rows;
  for (auto [name, type] : source.columns()) {
    type.shape.insert(type.shape.begin(), source.samples());
    rows[name] = Tensor(dtype, type.shape);
  }
  RETURN_IF_ERROR(source.Read(samples, 0, rows));
  std::map<std::string, Ids> columns;
  for (const auto& [name, tensor] : rows) {
    const Tensor wide = tensor.Cast(DType::kI64);
    columns[name].assign(wide.values<int64_t>().begin(), wide.values<int64_t>().end());
  }
  return columns;
}

// A hash of a target and of all that a model sees before it.
uint64_t Lesson(const int64_t* context, size_t size, int64_t target) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(context), size * sizeof(int64_t)}) +
         target;
}

// Sorted. They decide the loss.
std::vector<uint64_t> Lessons(const Source& source) {
  auto columns = ReadAll(source).value();
  const Ids &input = columns["input"], &target = columns["target"], &position = columns["position"];
  std::vector<uint64_t> lessons;
  for (size_t i = 0; i < input.size(); ++i) {
    if (target[i] != kIgnoredTarget)
      lessons.push_back(Lesson(&input[i - position[i]], position[i] + 1, target[i]));
  }
  std::ranges::sort(lessons);
  return lessons;
}

std::mt19937 Seeded(uint32_t seed) { return std::mt19937(seed); }

std::string MixedText(std::mt19937& random, size_t bytes) {
  constexpr const char* kParts[] = {"the", "cat", " ",       " ",  " ",    "  ",      "\n",      "\n\n",
                                    "\t",  ".",   ",",       "'s", "\"",   "\\",      "1234567", "世界",
                                    "。",  "é",   "e\u0301", "🙂", "</s>", "aaaaaaa", "\r"};
  std::string text;
  while (text.size() < bytes) {
    const char* part = kParts[random() % std::size(kParts)];
    // Some runs are longer than the context of a cut.
    for (int times = random() % 200 == 0 ? 301 : 1; times > 0; --times) text += part;
  }
  return absl::StrReplaceAll(text, {{"\r", "\r "}});
}

std::string TextLine(const std::string& text, bool ascii = false) {
  return Json{{"text", text}}.dump(-1, ' ', ascii) + "\n";
}

class TextTest : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    WriteBytes("m/tokenizer.json", Expected("tokenizer.json"));
    WriteBytes("m/tokenizer_config.json",
               R"({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})");
    WriteBytes("m/chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
  }

  std::string Expected(const std::string& name) const {
    return ReadBytes(start() + "/test/job/text/expected/" + name);
  }
  static int64_t Id(std::string_view token) {
    return Tokenizer::Load("m/tokenizer.json")->Find(token).value();
  }
  static sources::TextOptions Length(int64_t length, bool pack = true) { return {"m", length, pack}; }
  static sources::TextOptions Labelled(std::vector<std::string> classes = {}) {
    return {.tokenizer = "m", .length = 4, .labels = true, .classes = std::move(classes)};
  }
  static std::shared_ptr<StockSource> Stock(const OpenedSource& source) {
    return StockSource::Of(source.value());
  }
};

TEST_F(TextTest, PacksDocumentsWithTheirSpecialTokensAndPositions) {
  WriteBytes("a.jsonl", TextLine("x") + TextLine("xyz") + TextLine("yy"));
  const auto source = Stock(sources::Text({"a.jsonl"}, Length(8)));
  const int64_t x = Id("x"), y = Id("y"), z = Id("z"), no = kIgnoredTarget;
  auto columns = ReadAll(*source).value();
  EXPECT_EQ(columns["input"],
            (Ids{kBos, x, kEos, kBos, x, y, z, kEos, kBos, y, y, kEos, kPad, kPad, kPad, kPad}));
  EXPECT_EQ(columns["target"], (Ids{x, kEos, no, x, y, z, kEos, no, y, y, kEos, no, no, no, no, no}));
  EXPECT_EQ(columns["position"], (Ids{0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2, 3}));
  EXPECT_EQ(source->notices(), std::vector<std::string>{"3 documents in 2 rows, 75% full"});
  EXPECT_EQ(ReadAll(*source, DType::kI32).value(), columns);
  ASSERT_EQ(source->Keep({"target"}), absl::OkStatus());
  EXPECT_EQ(ReadAll(*source).value(), (std::map<std::string, Ids>{{"target", columns["target"]}}));
}

TEST_F(TextTest, ALongDocumentLosesNoTargetAndGetsNoRowWithoutOne) {
  auto columns = ReadAll(**sources::Text({WriteBytes("a.txt", "xyzxy")}, Length(3))).value();
  const int64_t x = Id("x"), y = Id("y"), z = Id("z");
  EXPECT_EQ(columns["input"], (Ids{kBos, x, y, z, x, y}));
  EXPECT_EQ(columns["target"], (Ids{x, y, z, x, y, kEos}));
  EXPECT_EQ(columns["position"], (Ids{0, 1, 2, 0, 1, 2}));
}

TEST_F(TextTest, PackingIsTightAndChangesNoLessonWithAnyThreads) {
  std::mt19937 random = Seeded(1);
  std::string lines;
  for (int i = 0; i < 600; ++i) lines += std::string(400, ' ') + TextLine(MixedText(random, random() % 40));
  ASSERT_GT(lines.size(), 1 << 17) << "threads must share the file";
  WriteBytes("a.jsonl", lines);
  const auto packed = Stock(sources::Text({"a.jsonl"}, {.tokenizer = "m", .length = 48, .threads = 3}));
  const auto alone = Stock(sources::Text({"a.jsonl"}, {.tokenizer = "m", .length = 48, .threads = 1}));
  EXPECT_TRUE(ReadAll(*packed).value() == ReadAll(*alone).value());
  EXPECT_EQ(packed->identity(), alone->identity());
  EXPECT_TRUE(Lessons(*packed) == Lessons(**sources::Text({"a.jsonl"}, Length(48, /*pack=*/false))));
  EXPECT_TRUE(Mentions(packed->notices()[0], {"600 documents"}));
  EXPECT_LT(std::ranges::count(ReadAll(*packed).value()["input"], kPad), packed->samples() * 48 * 3 / 100);
}

TEST_F(TextTest, ALargeTextHasTheIdsOfEncodingItWholeWithEachKindOfTokenizer) {
  WriteBytes("m/tokenizer_config.json", "{}");
  WriteBytes("m/config.json", R"({"eos_token_id": [7, 8]})");
  std::mt19937 random = Seeded(2);
  for (const char* kind :
       {"gpt2", "llama2", "llama3", "mistral", "metaspace", "prefix_space", "qwen", "bert"}) {
    WriteBytes("m/tokenizer.json",
               ReadBytes(start() + "/test/job/tokenizer/expected/" + kind + ".tokenizer.json"));
    std::string text = MixedText(random, 20'000);
    // The run of digits spans the place where two threads' ranges meet.
    if (std::string_view(kind) == "llama3")
      text += MixedText(random, 100'000) + std::string(20'000, '1') + MixedText(random, 20'000);
    std::vector<int32_t> whole = Tokenizer::Load("m/tokenizer.json")->Encode(text, true).value();
    whole.push_back(7);
    WriteBytes("a.txt", text);
    WriteBytes("windows.txt", "\xef\xbb\xbf" + absl::StrReplaceAll(text, {{"\n", "\r\n"}}));
    WriteBytes("escaped.jsonl", R"({"a": {"text": "\"\\"}, )" + TextLine(text, /*ascii=*/true).substr(1));
    WriteBytes("a.jsonl", TextLine(text));
    for (const char* path : {"a.txt", "windows.txt", "escaped.jsonl", "a.jsonl"}) {
      auto columns = ReadAll(**sources::Text({path}, Length(5000))).value();
      std::erase(columns["target"], kIgnoredTarget);
      columns["target"].insert(columns["target"].begin(), columns["input"][0]);
      EXPECT_TRUE(std::ranges::equal(columns["target"], whole)) << kind << " " << path;
    }
  }
}

TEST_F(TextTest, LinesAsPeopleSaveThemReadTheSame) {
  const auto clean =
      Stock(sources::Text({WriteBytes("a.jsonl", TextLine("a") + TextLine("b\r\n"))}, Length(8)));
  WriteBytes("b.JSONL", "\xef\xbb\xbf{\"text\":\"a\"}\r\n\r\n \t\n{\"text\":\"b\\r\\n\"}");
  const auto saved = Stock(sources::Text({"b.JSONL"}, Length(8)));
  EXPECT_EQ(ReadAll(*saved).value(), ReadAll(*clean).value());
  EXPECT_EQ(saved->identity(), clean->identity());
}

TEST_F(TextTest, AnEmptyTextWithoutATargetIsCounted) {
  WriteBytes("m/tokenizer.json", ReadBytes(start() + "/test/job/tokenizer/expected/gpt2.tokenizer.json"));
  WriteBytes("m/tokenizer_config.json", R"({"eos_token": "a"})");
  WriteBytes("a.jsonl", TextLine("") + TextLine("x"));
  EXPECT_EQ(Stock(sources::Text({"a.jsonl"}, Length(2)))->notices()[0],
            "1 document in 1 row, 100% full; left out 1 empty text");
}

TEST_F(TextTest, PathsAreFilesFoldersAndPatterns) {
  for (const char* path : {"d/z", "d/sub/y", "d/x", "d/.hidden/q", "e[1]/w"})
    WriteBytes(path, std::string(path).substr(strlen(path) - 1));
  const auto letters = [](const std::vector<std::string>& paths) {
    return ReadAll(**sources::Text(paths, Length(2))).value()["target"];
  };
  const int64_t w = Id("w"), x = Id("x"), y = Id("y"), z = Id("z");
  EXPECT_EQ(letters({"d"}), (Ids{y, kEos, x, kEos, z, kEos}));
  EXPECT_EQ(letters({"d/*"}), letters({"d"}));
  EXPECT_EQ(letters({"e[1]/w", "d/{z,x}"}), (Ids{w, kEos, x, kEos, z, kEos}));
  std::filesystem::create_directory("none");
  WriteBytes("empty.txt", "");
  for (const auto& [path, words] : {std::pair{"d/*.txt", "no file matches d/*.txt"},
                                    {"none", "none has no files"},
                                    {"d/w", "d/w"},
                                    {"empty.txt", "no data in empty.txt"}})
    EXPECT_TRUE(Refuses(sources::Text({path}, Length(2)).status(), {words}));
  EXPECT_TRUE(Refuses(sources::Text({}, Length(2)).status(), {"is empty"}));
}

TEST_F(TextTest, TheFirstBadLineIsNamed) {
  std::string good = "\n";
  for (int i = 0; i < 20'000; ++i) good += TextLine("a");
  const std::pair<std::string, const char*> cases[] = {
      {R"({"text": "a)", "not JSON at byte 12"},   {R"({"text": "a"} {})", "not JSON"},
      {"{\"text\": \"\xff\"}", "UTF-8"},           {"[]", "a list, not a JSON object"},
      {R"({"txt": "a"})", "missing key \"text\""}, {R"({"text": 1})", "an integer, but must be a string"}};
  for (const auto& [line, words] : cases) {
    WriteBytes("a.jsonl", absl::StrCat(good, line, "\n", good, "bad"));
    EXPECT_TRUE(Refuses(sources::Text({"a.jsonl"}, Length(8)).status(), {"a.jsonl:20002: ", words}));
  }
  EXPECT_TRUE(Refuses(sources::Text({WriteBytes("a.txt", good + "b\xe9")}, Length(8)).status(),
                      {"a.txt:20002: ", "UTF-8"}));
}

TEST_F(TextTest, WhatIsPastALimitIsRefused) {
  WriteBytes("a.txt", "\n" + std::string((1 << 22) + 1, 'a'));
  EXPECT_TRUE(Refuses(sources::Text({"a.txt"}, Length(8)).status(), {"a.txt:1", "4194304 bytes"}));
  std::filesystem::resize_file(WriteBytes("a.jsonl", "\n"), int64_t{1} << 36);
  EXPECT_TRUE(Refuses(sources::Text({"a.jsonl"}, Length(8)).status(), {"a.jsonl:2", "67108864 bytes"}));
}

TEST_F(TextTest, BadOptionsAndFoldersAreRefused) {
  const std::vector<std::string> paths = {WriteBytes("a.txt", "a")};
  EXPECT_TRUE(Refuses(sources::Text(paths, Length(0)).status(), {"`length` is 0"}));
  EXPECT_TRUE(Refuses(sources::Text(paths, {.length = 1}).status(), {"tokenizer.json"}));
  EXPECT_TRUE(Refuses(sources::Text(paths, {.tokenizer = "m", .length = 1, .threads = 0}).status(),
                      {"`threads` is 0"}));
  EXPECT_TRUE(Refuses(sources::Text(paths, {.tokenizer = "m", .length = 1, .classes = {"a"}}).status(),
                      {"`classes`"}));
  EXPECT_TRUE(Refuses(sources::Chat(paths, Labelled()).status(), {"`labels`"}));
  WriteBytes("m/tokenizer_config.json", "{}");
  EXPECT_TRUE(Refuses(sources::Text(paths, Length(1)).status(), {"no eos_token"}));
  WriteBytes("m/tokenizer_config.json", R"({"eos_token": "<end>"})");
  EXPECT_TRUE(Refuses(sources::Text(paths, Length(1)).status(), {"\"<end>\" is not in"}));
}

TEST_F(TextTest, IdsMustBeInTheModelsVocabulary) {
  const auto source = Stock(sources::Text({WriteBytes("a.jsonl", TextLine("x") + TextLine("z"))}, Length(8)));
  EXPECT_EQ(source->Load({.uses = {{"input", {.vocabulary = Id("z") + 1}}}}), absl::OkStatus());
  EXPECT_TRUE(Refuses(source->Load({.uses = {{"input", {.vocabulary = Id("z")}}}}),
                      {"a.jsonl:2", absl::StrCat("id ", Id("z"))}));
  EXPECT_TRUE(Refuses(source->Load({.uses = {{"target", {.classes = Id("z")}}}}), {"a.jsonl:2"}));
}

TEST_F(TextTest, ChangesAreNoticed) {
  const auto open = [] { return Stock(sources::Chat({"a.jsonl"}, Length(8))); };
  const std::string line = R"({"messages": [{"role": "assistant", "content": "xy"}]})";
  WriteBytes("a.jsonl", line);
  const auto source = open();
  const auto differing = [&] {
    Notes notes = open()->identity();
    std::erase_if(notes, [&](const auto& note) { return source->identity().at(note.first) == note.second; });
    return notes.size() == 1 ? notes.begin()->first : absl::StrCat(notes.size(), " notes");
  };
  for (const std::string& changed :
       {absl::StrReplaceAll(line, {{"xy", "xz"}}), absl::StrCat(line, "\n", line)}) {
    WriteBytes("a.jsonl", changed);
    EXPECT_TRUE(Refuses(ReadAll(*source).status(), {"a.jsonl changed while in use"}));
    EXPECT_EQ(differing(), "contents");
  }
  WriteBytes("a.jsonl", line);
  EXPECT_EQ(ReadAll(*source).status(), absl::OkStatus());
  WriteBytes("m/tokenizer.json", absl::StrReplaceAll(Expected("tokenizer.json"), {{"<unk>", "<UNK>"}}));
  EXPECT_EQ(differing(), "tokenizer");
  WriteBytes("m/tokenizer.json", Expected("tokenizer.json"));
  WriteBytes("m/chat_template.jinja", "{% for m in messages %}{{ m.content }}.{% endfor %}");
  EXPECT_EQ(differing(), "template");
}

TEST_F(TextTest, AChatsTargetsAreWhatEachAnswerAddsInTransformers) {
  WriteBytes("chats", Expected("chats.jsonl"));
  const Json cases = Json::parse(Expected("answers.json"));
  for (const auto& [name, documents] : {std::pair{"turns", 3}, {"joins_words", 3}, {"forgets_plans", 5}}) {
    WriteBytes("m/chat_template.jinja", cases[name]["template"].get<std::string>());
    std::vector<uint64_t> lessons;
    for (const Json& answer : cases[name]["answers"]) {
      const Ids ids = answer["ids"];
      for (size_t end = answer["prompt"]; end < ids.size(); ++end)
        lessons.push_back(Lesson(ids.data(), end, ids[end]));
    }
    std::ranges::sort(lessons);
    for (const bool pack : {true, false})
      EXPECT_EQ(Lessons(**sources::Chat({"chats"}, Length(256, pack))), lessons) << name;
    EXPECT_EQ(sources::Chat({"chats"}, Length(256, /*pack=*/false)).value()->samples(), documents) << name;
  }
}

TEST_F(TextTest, ABadChatIsNamed) {
  const auto chat = [](std::string_view messages, std::string_view more = "") {
    WriteBytes("a.jsonl", absl::StrCat("\n{\"messages\": ", messages, more, "}"));
    return sources::Chat({"a.jsonl"}, Length(4)).status();
  };
  const std::pair<std::string, const char*> cases[] = {
      {R"([{"role": "assistant", "content": "xyzxy"}])", "has 5 tokens, but `length` is 4"},
      {R"([{"role": "user", "content": "xy"}])", "no targets"},
      {R"([{"role": "user", "content": "xy"}, {"role": "assistant", "content": ""}])", "no targets"},
      {"[]", "no targets"},
      {R"([{"role": "assistant", "content": "x", "weight": 0}])", "no targets"},
      {R"([{"role": "assistant", "content": "x", "weight": 0.5}])", "must be 0 or 1"},
      {R"([{"role": "Assistant", "content": "x"}])", "lower case"},
      {R"([{"role": "assistant", "content": "x", "tool_calls": [1]}])", "message 1 has \"tool_calls\""},
      {"{}", "\"messages\" is a dict"},
      {"[1]", "message 1: it is an integer"},
      {R"([{"content": "x"}])", "message 1: missing key \"role\""},
      {R"([{"role": "user", "content": null}])", "message 1: \"content\" is none"},
      {Json(std::vector<int>(1025)).dump(), "at most 1024"}};
  for (const auto& [messages, words] : cases) EXPECT_TRUE(Refuses(chat(messages), {"a.jsonl:2: ", words}));

  const char* good = R"([{"role": "system", "content": "x"}, {"role": "assistant", "content": "y"}])";
  EXPECT_TRUE(Refuses(chat(good, R"(, "tools": "f")"), {"\"tools\" is a string"}));
  EXPECT_TRUE(Refuses(chat(good, R"(, "system": "f")"), {"\"system\" is a key of the line"}));
  WriteBytes("m/chat_template.jinja", "{{ messages[-1].content }}");
  EXPECT_TRUE(Refuses(chat(good), {"a.jsonl:2: ", "what message 2 adds", "system message"}));
  WriteBytes("m/chat_template.jinja", "{{ raise_exception('No system') }}");
  EXPECT_TRUE(Refuses(chat(good), {"a.jsonl:2: ", "chat_template.jinja: line 1", "No system"}));
}

TEST_F(TextTest, LabelledTextsHaveARowEach) {
  WriteBytes("a.jsonl", R"({"text": "x", "label": "pos"})"
                        "\n"
                        R"({"text": "xyz", "label": "neg"})");
  const auto source = Stock(sources::Text({"a.jsonl"}, Labelled()));
  auto columns = ReadAll(*source).value();
  EXPECT_EQ(columns["input"], (Ids{kBos, Id("x"), kPad, kPad, kBos, Id("x"), Id("y"), Id("z")}));
  EXPECT_EQ(columns["mask"], (Ids{1, 1, 0, 0, 1, 1, 1, 1}));
  EXPECT_EQ(columns["target"], (Ids{1, 0}));
  EXPECT_EQ(source->class_names(), (std::vector<std::string>{"neg", "pos"}));
  EXPECT_TRUE(
      Refuses(source->Load({.uses = {{"target", {.classes = 1}}}}), {"2 classes, but the model has 1"}));
  EXPECT_EQ(ReadAll(**sources::Text({"a.jsonl"}, Labelled({"pos", "so-so", "neg"}))).value()["target"],
            (Ids{0, 2}));
  EXPECT_TRUE(Refuses(sources::Text({"a.jsonl"}, Labelled({"pos"})).status(), {"a.jsonl:2", "\"neg\""}));
  EXPECT_TRUE(Refuses(sources::Text({"a.jsonl"}, Labelled({"a", "a"})).status(), {"\"a\" twice"}));

  const auto numbered =
      Stock(sources::Text({WriteBytes("b.jsonl", R"({"text": "x", "label": 2})")}, Labelled()));
  EXPECT_EQ(ReadAll(*numbered).value()["target"], Ids{2});
  EXPECT_EQ(numbered->Load({.uses = {{"target", {.classes = 3}}}}), absl::OkStatus());
  EXPECT_TRUE(Refuses(numbered->Load({.uses = {{"target", {.classes = 2}}}}), {"b.jsonl:1: the label is 2"}));
  EXPECT_TRUE(
      Refuses(sources::Text({"?.jsonl"}, Labelled()).status(), {"b.jsonl:1", "a.jsonl:1", "one kind"}));
  for (const auto& [line, words] : {std::pair{R"({"text": "xyzx", "label": 0})", "5 tokens"},
                                    {R"({"text": "x"})", "missing key \"label\""},
                                    {R"({"text": "x", "label": 0.5})", "is a float"}})
    EXPECT_TRUE(Refuses(sources::Text({WriteBytes("c", line)}, Labelled()).status(), {"c:1: ", words}));
}

TEST_F(TextTest, TokensComeFromShards) {
  WriteBytes("s/1.txt", "abcdef");
  WriteBytes("s/2.txt", "uvwxy");
  const auto source = Stock(sources::Tokens("s", 2));
  ASSERT_EQ(source->Load({}), absl::OkStatus());
  auto columns = ReadAll(*source).value();
  EXPECT_EQ(columns["input"], (Ids{'a', 'b', 'c', 'd', 'u', 'v', 'w', 'x'}));
  EXPECT_EQ(columns["target"], (Ids{'b', 'c', 'd', 'e', 'v', 'w', 'x', 'y'}));
  EXPECT_EQ(ReadAll(**sources::Tokens({"s/1.txt", "s/2.txt"}, 2)).value(), columns);
  EXPECT_TRUE(Refuses(sources::Tokens("s/*", 5).status(), {"s/2.txt has 5 tokens"}));
  EXPECT_TRUE(Refuses(Stock(sources::Tokens("s", 2))->Load({.uses = {{"input", {.vocabulary = 'y'}}}}),
                      {"s/2.txt", "token 4 "}));

  const auto time = std::filesystem::last_write_time("s/2.txt");
  std::filesystem::last_write_time(WriteBytes("s/2.txt", "uvwxz"), time + std::chrono::seconds(1));
  EXPECT_TRUE(Refuses(ReadAll(*source).status(), {"s/2.txt changed while in use"}));
  const auto later = Stock(sources::Tokens("s", 2));
  ASSERT_EQ(later->Load({}), absl::OkStatus());
  EXPECT_NE(later->identity(), source->identity());
}

}  // namespace
}  // namespace sluice
