#include "job/data/text/template/template.h"

#include <gtest/gtest.h>

#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/chat.h"
#include "test/job/files/scratch.h"

namespace sluice::jinja {
namespace {

absl::StatusOr<std::string> Rendered(std::string_view source, const Object::Entries& variables = {}) {
  ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
  return parsed.Render(variables);
}

std::string Times(int count, std::string_view text) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

TEST(Template, RendersAndFailsAsInTransformers) {
  const std::vector<std::string> lines =
      absl::StrSplit(ReadBytes("test/job/template/expected.jsonl"), '\n', absl::SkipEmpty());
  ASSERT_GT(lines.size(), 100);
  const Object variables = ParseJson(lines[0]).value();
  for (size_t i = 1; i < lines.size(); ++i) {
    const Object::Items pair = ParseJson(lines[i]).value().items();
    const absl::StatusOr<std::string> text = Rendered(pair[0].string(), variables.entries());
    if (pair[1].given()) {
      EXPECT_EQ(text.value_or(text.status().ToString()), pair[1].string()) << pair[0].string();
    } else {
      EXPECT_TRUE(Refuses(text.status(), {"line "})) << pair[0].string();
    }
  }
}

TEST(Template, RefusesTheRestOfJinjaByNameAndLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'file' %}", "tag \"include\""},
      {"{% import 'file' as f %}", "tag \"import\""},
      {"{% macro f() %}{% endmacro %}", "tag \"macro\""},
      {"{% set a %}b{% endset %}", "tag \"set\""},
      {"{% for a in [] %}{% else %}{% endfor %}", "tag \"else\""},
      {"{% for a in [] recursive %}{% endfor %}", "\"recursive\""},
      {"{% for a in [1] if n.on %}{% set n.on = 0 %}{% endfor %}", "change \"n\""},
      {"{% for a in [1] %}{{ loop.depth }}{% endfor %}", "\"loop.depth\""},
      {"{% set n = namespace() %}{% set n.self = n %}", "a namespace"},
      {"{% if false %}{{ a | safe }}{% endif %}", "filter \"safe\""},
      {"{{ a is odd }}", "test \"odd\""},
      {"{{ [1] | select('odd') }}", "test \"odd\""},
      {"{{ a.format(1) }}", "method \"format\""},
      {"{{ {'items': 1}.items }}", "method \"items\""},
      {"{{ lipsum() }}", "function \"lipsum\""},
      {"{{ a | tojson(sort_keys=true) }}", "argument \"sort_keys\""},
      {"{{ a | length(1) }}", "argument 1 of \"length\""},
      {"{{ 1 / 2 }}", "operator \"/\""},
      {"{{ 1 < 2 < 3 }}", "chain of comparisons"},
      {"{{ 1.5 }}", "\"1.5\""},
      {"{{ 'é' | upper }}", "\"upper\""},
      {"{{ '\\101' }}", "escape \"\\1\""},
      {"{{ strftime_now('%Z') }}", "\"%Z\""}};
  for (const auto& [source, name] : cases)
    EXPECT_TRUE(
        Refuses(Rendered(absl::StrCat("a\n{# b\n#}", source)).status(), {"line 3: ", name, "supported"}));
}

TEST(Template, BoundsTimeDepthAndOutput) {
  const auto repeat = [](std::string_view first, std::string_view next, int times) {
    return absl::StrCat("{% set n = namespace(v=", first, ") %}{% for i in range(", times,
                        ") %}{% set n.v = ", next, " %}{% endfor %}");
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "4194304 steps"},
      {repeat("'a'", "n.v + n.v", 99), "4194304 steps"},
      {repeat("[]", "[n.v, n.v]", 60) + "{{ n.v == n.v }}", "4194304 steps"},
      {repeat("'a'", "n.v + n.v", 20) + "{% for i in range(65) %}{{ n.v }}{% endfor %}", "67108864 bytes"},
      {repeat("[]", "[n.v]", 99), "64 levels"},
      {repeat("3", "n.v * n.v", 9), "64 bits"},
      {"{{ " + Times(9999, "(") + "}}", "64 levels"},
      {"{{ " + Times(9999, "not ") + "}}", "64 levels"},
      {"{{ 1" + Times(9999, "-") + "}}", "64 levels"},
      {Times(9999, "{% if 1 %}"), "64 levels"},
      {std::string(kMaxTemplateBytes + 1, 'a'), "at most 1048576"},
      {"\n\xff", "line 2: it is not UTF-8"}};
  for (const auto& [source, limit] : cases) EXPECT_TRUE(Refuses(Rendered(source).status(), {limit}));
  EXPECT_EQ(Rendered("{{ 0" + Times(50'000, "+1") + " }}").value(), "50000");
  EXPECT_TRUE(Refuses(ParseJson(Times(9999, "[")).status(), {"64 levels"}));
}

using Folder = ScratchTest;

TEST_F(Folder, GivesItsTemplateAndSpecialTokens) {
  WriteBytes("m/tokenizer_config.json",
             R"({"bos_token": "<s>", "eos_token": {"content": "</s>"},
      "pad_token": null, "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content )"
             R"(+ eos_token }}{% endfor %}{{ pad_token }}{{ tools }}{{ '>' if add_generation_prompt }}"})");
  const std::vector<ChatMessage> messages = {{"user", "a"}, {"assistant", "b"}};
  EXPECT_EQ(ChatTemplate::Load("m")->Render(messages, true).value(), "<s>user: a</s>assistant: b</s>None>");
  EXPECT_EQ(ChatTemplate::Load("m")->Render({}, false).value(), "<s>None");
  EXPECT_TRUE(
      Refuses(ChatTemplate::Load("m")->Render({{"user", "\xff"}}, true).status(), {"message 1", "UTF-8"}));

  WriteBytes("m/special_tokens_map.json", R"({"eos_token": "<end>"})");
  WriteBytes("m/chat_template.jinja", "{{ bos_token + strftime_now('%d %b %Y') + eos_token }}\n");
  EXPECT_EQ(ChatTemplate::Load("m")->Render(messages, true).value(), "<s>26 Jul 2024<end>");

  WriteBytes("m/chat_template.jinja", "\n{{ raise_exception('Roles must alternate') }}");
  EXPECT_TRUE(Refuses(ChatTemplate::Load("m")->Render(messages, true).status(),
                      {"m/chat_template.jinja: line 2", "Roles must alternate"}));
}

TEST_F(Folder, WithoutOneTemplateIsRefused) {
  EXPECT_TRUE(Refuses(ChatTemplate::Load("m").status(), {"m has no chat template"}));
  const std::pair<const char*, const char*> cases[] = {
      {R"({"chat_template": [{"name": "default"}]})", "is a list"},
      {R"({"chat_template": "{% raw %}"})", "chat_template: line 1"},
      {R"({"chat_template": "", "eos_token": 2})", "eos_token is an integer"},
      {"[]", "not a JSON object"},
      {"{", "not JSON"}};
  for (const auto& [config, words] : cases) {
    WriteBytes("m/tokenizer_config.json", config);
    EXPECT_TRUE(Refuses(ChatTemplate::Load("m").status(), {words}));
  }
}

}  // namespace
}  // namespace sluice::jinja
