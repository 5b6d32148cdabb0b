#include <glog/logging.h>

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "job/data/text/tokenizer/pattern.h"
#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/unicode.h"

namespace sluice::tokenizing {
namespace {

// Each matches at every character, takes linear time, and means to PCRE2 what it does to Hugging Face's
// Oniguruma. None of that could be said of whatever a file might hold.
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kMistralNemoWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kKnownWords[] = {kGpt2Words, kLlama3Words, kQwen2Words, kMistralNemoWords};

void KeepWhole(Piece piece, TakePiece take) { take(piece); }

PreTokenizer ByPattern(std::string_view expression) {
  return [pattern = Pattern(expression)](Piece piece, TakePiece take) {
    for (size_t at = 0; at < piece.text.size();) {
      const size_t bytes = pattern.Match(piece.text.substr(at));
      CHECK_GT(bytes, 0);
      take(piece.Part(at, bytes));
      at += bytes;
    }
  };
}

// Neighbours of one kind make a word, but for those that stand alone or are dropped.
enum class Kind : uint8_t { kPlain, kDigit, kAlone, kDropped };

template <typename KindOf>
PreTokenizer ByKind(KindOf kind_of) {
  return [kind_of](Piece piece, TakePiece take) {
    size_t start = 0;
    Kind current = Kind::kDropped;
    for (std::string_view rest = piece.text; !rest.empty();) {
      const size_t at = piece.text.size() - rest.size();
      const Kind kind = kind_of(TakeCharacter(rest));
      if (kind == current && kind != Kind::kAlone) continue;
      if (current != Kind::kDropped) take(piece.Part(start, at - start));
      start = at;
      current = kind;
    }
    if (current != Kind::kDropped) take(piece.Part(start, std::string_view::npos));
  };
}

PreTokenizer ByteLevel(bool add_space, const PreTokenizer& cut) {
  return [add_space, cut](Piece piece, TakePiece take) {
    std::string spaced, letters;
    if (add_space && piece.text[0] != ' ') piece.text = spaced = absl::StrCat(" ", piece.text);
    cut(piece, [&](Piece word) {
      letters.clear();
      AppendByteLetters(word.text, letters);
      take({letters, word.first});
    });
  };
}

PreTokenizer ByMetaspace(const Metaspace& rule) {
  return [rule](Piece piece, TakePiece take) {
    using enum Metaspace::Prepend;
    std::string text = absl::StrReplaceAll(piece.text, {{" ", rule.mark}});
    if ((rule.prepend == kAlways || (rule.prepend == kFirst && piece.first)) && !text.starts_with(rule.mark))
      text.insert(0, rule.mark);
    piece.text = text;
    for (size_t at = 0; at < text.size();) {
      const size_t end = rule.split ? std::min(text.find(rule.mark, at + 1), text.size()) : text.size();
      take(piece.Part(at, end - at));
      at = end;
    }
  };
}

PreTokenizer ReadSplit(const Setting& step) {
  step.Knows({"pattern", "behavior", "invert"});
  if (step["behavior"].Text() != "Isolated") step["behavior"].Unsupported("Isolated");
  step["invert"].Requires("false");
  const Setting pattern = step["pattern"];
  if (!pattern["String"].IsNull()) pattern.Refuse("is a String, which is not supported; it must be a Regex");
  const std::string expression = pattern["Regex"].Text();
  if (std::ranges::count(kKnownWords, expression) > 0) return ByPattern(expression);
  pattern["Regex"].Unsupported("that of GPT-2, Llama 3, Qwen2 or Mistral NeMo");
  return KeepWhole;
}

PreTokenizer ReadPreTokenizerStep(const Setting& step) {
  const std::string type = step["type"].Text();
  if (type == "Split") return ReadSplit(step);
  if (type == "Metaspace") return ByMetaspace(ReadMetaspace(step));
  if (type == "ByteLevel") {
    CheckByteLevel(step);
    return ByteLevel(step["add_prefix_space"].Flag(),
                     step["use_regex"].Flag(true) ? ByPattern(kGpt2Words) : KeepWhole);
  }
  if (type == "Digits") {
    step.Knows({"individual_digits"});
    const Kind digit = step["individual_digits"].Flag() ? Kind::kAlone : Kind::kDigit;
    return ByKind([digit](char32_t code) { return IsNumber(code) ? digit : Kind::kPlain; });
  }
  if (type == "BertPreTokenizer") {
    step.Knows({});
    return ByKind([](char32_t code) {
      if (IsSpace(code)) return Kind::kDropped;
      return IsPunctuation(code) ? Kind::kAlone : Kind::kPlain;
    });
  }
  step["type"].Unsupported("BertPreTokenizer, ByteLevel, Digits, Metaspace, Split or Sequence");
  return KeepWhole;
}

}  // namespace

Metaspace ReadMetaspace(const Setting& step) {
  using enum Metaspace::Prepend;
  step.Knows({"replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"});
  // Older files have only "add_prefix_space".
  const bool prepends = step["add_prefix_space"].Flag(true);
  const Setting scheme = step["prepend_scheme"];
  const std::string name = scheme.Text(prepends ? "always" : "never");
  if (name != "never" && !prepends) scheme.Unsupported("never, since add_prefix_space is false");
  if (name != "never" && name != "first" && name != "always") scheme.Unsupported("always, first or never");
  return {step["replacement"].Character(),
          name == "never"   ? kNever
          : name == "first" ? kFirst
                            : kAlways,
          step["split"].Flag(true)};
}

PreTokenizer ReadPreTokenizer(const Setting& pre_tokenizer) {
  PreTokenizer all;
  for (const Setting& step : pre_tokenizer.Steps("pretokenizers")) {
    PreTokenizer next = ReadPreTokenizerStep(step);
    all = !all ? next : [earlier = all, next](Piece piece, TakePiece take) {
      earlier(piece, [&](Piece word) { next(word, take); });
    };
  }
  return all ? all : KeepWhole;
}

}  // namespace sluice::tokenizing
