#include "job/data/text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "job/data/text/tokenizer/pattern.h"
#include "job/data/text/tokenizer/unicode.h"

namespace sluice::tokenizing {
namespace {

bool TouchesWord(std::string_view before, std::string_view after) {
  static const auto* const kLetter = new Pattern(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return kLetter->Match(after) > 0 || (!before.empty() && kLetter->Match(LastCharacter(before)) > 0);
}

// Where the white space before `end` starts, but not before `limit`.
size_t StartOfSpace(std::string_view text, size_t end, size_t limit) {
  while (end > limit) {
    const Character last = FirstCharacter(LastCharacter(text.substr(0, end)));
    if (!IsSpace(last.code)) break;
    end -= last.bytes;
  }
  return std::max(end, limit);
}

size_t EndOfSpace(std::string_view text, size_t start) {
  while (start < text.size()) {
    const Character first = FirstCharacter(text.substr(start));
    if (!IsSpace(first.code)) break;
    start += first.bytes;
  }
  return start;
}

}  // namespace

AddedTokens::AddedTokens(const Setting& added_tokens, const Vocabulary& vocabulary,
                         const Normalizer& normalizer)
    : size_(vocabulary.size()) {
  if (added_tokens.IsNull()) return;
  int32_t next_id = vocabulary.count();
  for (const Setting& entry : added_tokens.Items()) {
    entry.Knows({"id", "content", "special", "single_word", "lstrip", "rstrip", "normalized"});
    const std::string content = entry["content"].Text();
    if (content.empty() || content.size() > Trie::kMaxTokenBytes)
      entry["content"].Refuse("must have 1 to ", Trie::kMaxTokenBytes, " bytes, but has ", content.size());
    // Hugging Face counts for itself, whatever the file says. Where the two differ, neither can be trusted.
    const int32_t known = vocabulary.Find(content);
    const int32_t id = known == kNoId ? next_id++ : known;
    if (known == kNoId && vocabulary.Token(id))
      entry.Refuse("would get the id ", id, ", which the vocabulary uses");
    if (!ids_.emplace(content, id).second) entry.Refuse("repeats ", Quoted(content));
    if (const int64_t stated = entry["id"].Number(INT32_MAX); stated != id)
      entry.Refuse("gives ", Quoted(content), " the id ", stated, ", but the tokens before it make that ",
                   id);
    const bool normalized = entry["normalized"].Flag();
    if (!entry.ok()) return;
    Token token{normalized && normalizer ? normalizer(content) : content, entry["special"].Flag(),
                entry["single_word"].Flag(), entry["lstrip"].Flag(), entry["rstrip"].Flag()};
    if (!(normalized ? normalized_ : raw_).Add(token.text, id))
      entry.Refuse("is normalized to ", Quoted(token.text), ", as an earlier token is");
    tokens_[id] = std::move(token);
    size_ = std::max(size_, id + 1);
  }
}

void AddedTokens::Cut(Stage stage, Piece piece, std::vector<int32_t>& ids, TakePiece take) const {
  const Trie& trie = stage == Stage::kRaw ? raw_ : normalized_;
  const std::string_view text = piece.text;
  size_t done = 0;
  size_t space_end = 0;  // Kept, so that tokens within white space do not each walk to its end.
  for (size_t at = 0; at < text.size();) {
    const Trie::Match match = trie.Longest(text.substr(at));
    size_t start = at;
    at += std::max<size_t>(match.bytes, 1);
    if (match.bytes == 0) continue;
    const Token& token = tokens_.at(match.value);
    if (token.single_word && TouchesWord(text.substr(0, start), text.substr(at))) continue;
    if (token.lstrip) start = StartOfSpace(text, start, done);
    if (token.rstrip) space_end = EndOfSpace(text, std::max(at, space_end));
    if (done < start) take(piece.Part(done, start - done));
    done = token.rstrip ? space_end : at;
    if (start < done) ids.push_back(match.value);
  }
  if (done < text.size()) take(piece.Part(done, std::string_view::npos));
}

}  // namespace sluice::tokenizing
