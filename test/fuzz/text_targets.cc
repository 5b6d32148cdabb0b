// The targets for chat templates, and for files of texts and chats.
#include <algorithm>
#include <numeric>

#include "core/base/status.h"
#include "job/data/text/template/characters.h"
#include "job/data/text/template/template.h"
#include "job/sluice.h"
#include "test/fuzz/samples.h"
#include "test/fuzz/targets.h"
#include "test/job/files/scratch.h"

namespace sluice::fuzz {
namespace {

constexpr char kChatLine[] =
    R"({"messages": [{"role": "user", "content": " é世 <a>b"}, {"role": "assistant", "content": "c|d\n"}, )"
    R"({"role": "tool"}, )"
    R"({"role": "assistant", "tool_calls": [{"n": -1.5e-7}]}], "tools": [{"a": [null, true, 2]}]})";

absl::Status ParseTemplate(const std::string& bytes) {
  static const jinja::Object variables = jinja::ParseJson(kChatLine).value();
  ASSIGN_OR_RETURN(const jinja::Template parsed, jinja::Template::Parse(bytes));
  ASSIGN_OR_RETURN(const std::string text, parsed.Render(variables.entries()));
  if (jinja::FindBadUtf8(text)) return Failed("its text is not UTF-8");
  return parsed.Render(variables.entries()) == absl::StatusOr<std::string>(text)
             ? absl::OkStatus()
             : Failed("it renders otherwise a second time");
}

// Sorted, without the ignored ones.
absl::StatusOr<std::vector<int64_t>> TargetsOf(const OpenedSource& opened) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Source> source, opened);
  std::vector<int64_t> samples(source->samples());
  std::iota(samples.begin(), samples.end(), 0);
  Tensors rows;
  for (auto [name, type] : source->columns()) {
    type.shape.insert(type.shape.begin(), source->samples());
    rows[name] = Tensor(type.dtype, type.shape);
  }
  RETURN_IF_ERROR(MustWork(source->Read(samples, 0, rows)));
  std::vector<int64_t> targets(rows["target"].values<int64_t>().begin(),
                               rows["target"].values<int64_t>().end());
  std::erase(targets, kIgnoredTarget);
  std::ranges::sort(targets);
  return targets;
}

// The first byte chooses the kind of file. The first tilde stands for enough text to be cut into parts.
absl::Status ParseLines(const std::string& bytes) {
  const int kind = bytes[0] & 3;
  std::string content = bytes.substr(bytes.empty() ? 0 : 1);
  if (const size_t at = content.find('~'); at != std::string::npos)
    content.replace(at, 1, Repeated(R"(the \ud83d\ude42\u00e9, 世\n)", 330));
  const std::string path = Overwrite(kind == 3 ? "data.txt" : "data.jsonl", content);
  const auto read = [&](bool pack) {
    const sources::TextOptions options{"model", /*length=*/512, pack, /*labels=*/kind == 2,
                                       {},      /*threads=*/1};
    return TargetsOf(kind == 1 ? sources::Chat({path}, options) : sources::Text({path}, options));
  };
  const absl::StatusOr<std::vector<int64_t>> packed = read(true);
  return read(false) == packed ? packed.status() : Failed("packing changes its targets");
}

}  // namespace

Target TemplateTarget(const std::string& /*root*/) {
  constexpr char kLoop[] =
      "{% for m in messages[::-1] if m.content %}\n  {{- m['role'] + m.content | trim ~ loop.index }}"
      "{% if loop.last %}{% break %}{% elif not tools %}{% else +%} {% endif %}{% endfor %}";
  constexpr char kNamespace[] =
      "{% set n = namespace(v=[1, 'a\\u00e9']) %}{% for i in range(3) %}"
      "{% set n.v = [n.v, {'k': i * 2 // 3 % -5}] + n.v[1:] %}{% endfor %}{{ n.v }}{# c -#} ";
  return {
      .parse = ParseTemplate,
      .seeds =
          {kLoop, kNamespace,
           "{{ tools | tojson(indent=2) }}{{ messages | selectattr('role', 'eq', 'user') | list }}",
           "{{ messages[0].content.split('<a>')[-1].strip(' b') if x is not defined and 1 < 2 else 0 }}",
           "{% for k, v in tools[0].items() %}{{ (k, v) }}{% endfor %}{{ strftime_now('%d') in 'é'[0] }}"},
      .words = {"{{",
                "}}",
                "{%",
                "%}",
                "-",
                "(",
                ")",
                "messages",
                "tools",
                "loop",
                "none",
                "''",
                "'é'",
                "n.v",
                " | length",
                " | join",
                " | reverse",
                " | first",
                " | map('string')",
                " | items",
                " | default",
                ".replace('a', 'aa')",
                ".get('role')",
                ".startswith('c')",
                " is string",
                "{% generation %}"},
      .mutate = &Mutator::Text,
      .max_allocation_bytes = 1 << 28};  // As much as a rendering may make.
}

Target TextLinesTarget(const std::string& root) {
  WriteBytes("model/tokenizer.json", ReadBytes(root + "/test/job/text/expected/tokenizer.json"));
  WriteBytes("model/tokenizer_config.json", R"({"eos_token": "</s>"})");
  WriteBytes("model/chat_template.jinja",
             "{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.tool_calls }}"
             "{{ m.content if loop.last else (m.content ~ '').split('|')[-1] }}</s>{% endfor %}"
             "{{ 'assistant ' if add_generation_prompt }}");
  return {
      .parse = ParseLines,
      .seeds = {"0\xef\xbb\xbf{\"text\": \"the cat\"}\r\n\n{\"id\": [1], \"text\": \"\\\"é\"}",
                R"(0{"a": "\\", "text": "b ~ c"})", absl::StrCat("1", kChatLine, "\n", kChatLine),
                "2{\"text\": \"a\", \"label\": \"b\"}\n", R"(2{"text": "", "label": 1})", "3the\r\ncat ~ é"},
      .words = {"\n", "\r\n", "\\", "\"", "{", "}", "[", "]", "~", "null", "\\ud83d", "\xef\xbb\xbf", "</s>",
                "\"text\": \"\",", "assistant", "system"},
      .mutate = &Mutator::Text};
}

}  // namespace sluice::fuzz
