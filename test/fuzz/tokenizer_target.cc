#include <algorithm>
#include <numeric>

#include "core/base/status.h"
#include "job/tokenizer.h"
#include "test/fuzz/targets.h"

namespace sluice::fuzz {
namespace {

// Each is followed by a model.
constexpr std::string_view kByteLevelSteps = R"json({"normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
  {"type": "ByteLevel", "add_prefix_space": true, "use_regex": true}]},
"post_processor": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"},
)json";
constexpr std::string_view kFallbackSteps = R"json({"normalizer": {"type": "Sequence", "normalizers": [
  {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
"post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [0, 1]}},
  "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
"decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Metaspace", "replacement": "▁"},
  {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
)json";
constexpr std::string_view kBertSteps = R"json({"pre_tokenizer": {"type": "BertPreTokenizer"},
"normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
"post_processor": {"type": "BertProcessing", "cls": ["a", 1], "sep": ["b", 2]},
"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
)json";

constexpr std::string_view kBpeModel =
    R"json("model": {"type": "BPE", "byte_fallback": true, "fuse_unk": true,
"ignore_merges": false, "merges": ["a b", ["ab", "ab"]],
)json";
constexpr std::string_view kWordPieceModel = R"json("model": {"type": "WordPiece",
"continuing_subword_prefix": "##", "max_input_chars_per_word": 5,
)json";

constexpr std::string_view kTokenLists = R"json("unk_token": "?", "vocab": {"?": 0, "a": 1, "b": 2, "ab": 3,
"abab": 4, "##b": 5, "▁": 6, "Ġ": 7, "Ã": 8, "©": 9, "<0xC3>": 10, "<0xA9>": 11}},
"added_tokens": [
{"id": 12, "content": "<s>", "special": true, "normalized": false, "single_word": false, "lstrip": true, "rstrip": true},
{"id": 13, "content": "É", "special": false, "normalized": true, "single_word": true, "lstrip": false, "rstrip": false}],
"truncation": {"text": "abab abb é  <s> É 12 你 e\u0301"}})json";

absl::Status CheckDecoding(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  TextStream stream(tokenizer, {});
  std::string text = tokenizer.Decode(ids);
  for (const int32_t id : ids) text += stream.Add(id);
  return MustWork(tokenizer.Encode(text + stream.Finish()).status());  // Which needs valid UTF-8.
}

// The file is also the text, so it has its own tokens in it. Nothing reads "truncation", so any text fits
// there.
absl::Status UseTokenizer(const std::string& bytes) {
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Parse(bytes));
  ASSIGN_OR_RETURN(const std::vector<int32_t> ids, tokenizer.Encode(bytes));
  if (std::ranges::any_of(ids, [&](int32_t id) { return id < 0 || id >= tokenizer.size(); }))
    return Failed("an id is not below ", tokenizer.size());
  std::vector<int32_t> in_order(32);
  std::iota(in_order.begin(), in_order.end(), -1);
  RETURN_IF_ERROR(CheckDecoding(tokenizer, in_order));
  return CheckDecoding(tokenizer, ids);
}

}  // namespace

Target TokenizerTarget(const std::string& /*root*/) {
  return {.parse = UseTokenizer,
          .seeds = {absl::StrCat(kByteLevelSteps, kBpeModel, kTokenLists),
                    absl::StrCat(kFallbackSteps, kBpeModel, kTokenLists),
                    absl::StrCat(kBertSteps, kWordPieceModel, kTokenLists)},
          .words = {"null", "true", "false", "0", "65536", "[]", "{}", "\"\"", " ", "always", "never",
                    "Split", "\\u0000", "\u0323", "\u3000", "\u1100\u1161", "😀", "<0xFF>"},
          .mutate = &Mutator::Text};
}

}  // namespace sluice::fuzz
