// WordPiece: the longest token that fits, again and again. A word that this does not use up is unknown.
#include <algorithm>

#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/trie.h"

namespace sluice::tokenizing {
namespace {

struct WordPiece {
  int32_t unknown;
  int64_t max_characters;
  Trie starts, continuations;

  void operator()(std::string_view word, std::vector<int32_t>& ids) const {
    const size_t before = ids.size();
    if (std::ranges::count_if(word, [](char byte) { return (byte & 0xC0) != 0x80; }) > max_characters)
      return ids.push_back(unknown);
    for (const Trie* trie = &starts; !word.empty(); trie = &continuations) {
      const Trie::Match match = trie->Longest(word);
      if (match.bytes == 0) {
        ids.resize(before);
        return ids.push_back(unknown);
      }
      ids.push_back(match.value);
      word.remove_prefix(match.bytes);
    }
  }
};

}  // namespace

WordModel ReadWordPiece(const Setting& model, const Vocabulary& vocabulary) {
  model.Knows({"vocab", "unk_token", "continuing_subword_prefix", "max_input_chars_per_word"});
  WordPiece result{vocabulary.IdOf(model["unk_token"]), model["max_input_chars_per_word"].Number(INT32_MAX)};
  const std::string prefix = model["continuing_subword_prefix"].Text();
  for (int32_t id = 0; id < vocabulary.size() && model.ok(); ++id) {
    const std::string_view token = vocabulary.Token(id).value_or("");
    if (token.size() > Trie::kMaxTokenBytes) {
      model["vocab"].Refuse("has a token of ", token.size(), " bytes, and the limit is ",
                            Trie::kMaxTokenBytes, ": ", Quoted(token));
      break;
    }
    result.starts.Add(token, id);
    if (token.starts_with(prefix)) result.continuations.Add(token.substr(prefix.size()), id);
  }
  return result;
}

}  // namespace sluice::tokenizing
