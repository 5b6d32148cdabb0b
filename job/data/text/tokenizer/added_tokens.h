// The tokens that are found in a text before it is cut into words.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/trie.h"

namespace sluice::tokenizing {

class AddedTokens {
 public:
  struct Token {
    std::string text;  // Normalized, if it is sought in normalized text.
    bool special, single_word, lstrip, rstrip;
  };
  enum class Stage : uint8_t { kRaw, kNormalized };

  AddedTokens(const Setting& added_tokens, const Vocabulary& vocabulary, const Normalizer& normalizer);

  // Appends the ids of the stage's tokens, and calls `take` in turn for the text between them.
  void Cut(Stage stage, Piece piece, std::vector<int32_t>& ids, TakePiece take) const;

  int32_t Find(std::string_view content) const {
    const auto found = ids_.find(content);
    return found == ids_.end() ? kNoId : found->second;
  }
  const Token* TokenOf(int32_t id) const {
    const auto found = tokens_.find(id);
    return found == tokens_.end() ? nullptr : &found->second;
  }
  // One more than the largest id, here or in the vocabulary.
  int32_t size() const { return size_; }

 private:
  absl::flat_hash_map<std::string, int32_t> ids_;
  absl::flat_hash_map<int32_t, Token> tokens_;
  Trie raw_, normalized_;
  int32_t size_;
};

}  // namespace sluice::tokenizing
