#include <utility>

#include "absl/strings/str_replace.h"
#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/unicode.h"

namespace sluice::tokenizing {
namespace {

// BERT's list, which leaves out U+2B820 to U+2B91F.
bool IsChinese(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) { return first <= code && code <= last; };
  return code >= 0x3400 && (within(0x3400, 0x4DBF) || within(0x4E00, 0x9FFF) || within(0xF900, 0xFAFF) ||
                            within(0x20000, 0x2A6DF) || within(0x2A700, 0x2B81F) ||
                            within(0x2B920, 0x2CEAF) || within(0x2F800, 0x2FA1F));
}

struct BertNormalizer {
  bool clean, space_chinese, lowercase, strip_accents;

  std::string operator()(std::string_view text) const {
    std::string cleaned;
    cleaned.reserve(text.size());
    while (!text.empty()) {
      const char32_t code = TakeCharacter(text);
      const bool is_layout = code == '\t' || code == '\n' || code == '\r';
      if (clean && !is_layout && (code == kReplacement || IsControl(code))) continue;
      const bool spaced = space_chinese && IsChinese(code);
      if (spaced) cleaned.push_back(' ');
      AppendCharacter(clean && IsSpace(code) ? ' ' : code, cleaned);
      if (spaced) cleaned.push_back(' ');
    }
    if (strip_accents) cleaned = InForm(Form::kDecomposed, cleaned);
    std::string result;
    result.reserve(cleaned.size());
    for (text = cleaned; !text.empty();) {
      const char32_t code = TakeCharacter(text);
      if (strip_accents && IsAccent(code)) continue;
      lowercase ? AppendLowercase(code, result) : AppendCharacter(code, result);
    }
    return result;
  }
};

Normalizer ReadNormalizerStep(const Setting& step) {
  const std::string type = step["type"].Text();
  if (type == "NFC") {
    step.Knows({});
    return [](std::string_view text) { return InForm(Form::kComposed, text); };
  }
  if (type == "Prepend") {
    step.Knows({"prepend"});
    return [mark = step["prepend"].Character()](std::string_view text) { return absl::StrCat(mark, text); };
  }
  if (type == "Replace") {
    return [rule = ReadReplace(step)](std::string_view text) {
      return absl::StrReplaceAll(text, {{rule.from, rule.to}});
    };
  }
  if (type == "BertNormalizer") {
    step.Knows({"clean_text", "handle_chinese_chars", "lowercase", "strip_accents"});
    const bool lowercase = step["lowercase"].Flag();
    return BertNormalizer{step["clean_text"].Flag(), step["handle_chinese_chars"].Flag(), lowercase,
                          step["strip_accents"].Flag(lowercase)};
  }
  step["type"].Unsupported("BertNormalizer, NFC, Prepend, Replace or Sequence");
  return nullptr;
}

}  // namespace

Respelling ReadReplace(const Setting& step) {
  step.Knows({"pattern", "content"});
  const Setting pattern = step["pattern"];
  if (!pattern["Regex"].IsNull()) pattern.Refuse("is a Regex, which is not supported; it must be a String");
  return {pattern["String"].Character(), step["content"].Character()};
}

Normalizer ReadNormalizer(const Setting& normalizer) {
  Normalizer all;
  for (const Setting& step : normalizer.Steps("normalizers")) {
    Normalizer next = ReadNormalizerStep(step);
    all = !all ? next : [earlier = all, next](std::string_view text) {
      const std::string between = earlier(text);
      return between.empty() ? std::string() : next(between);
    };
  }
  return all;
}

}  // namespace sluice::tokenizing
