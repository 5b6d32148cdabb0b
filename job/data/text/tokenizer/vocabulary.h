// The model's tokens and their ids.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "job/data/text/tokenizer/document.h"

namespace sluice::tokenizing {

inline constexpr int32_t kNoId = -1;

class Vocabulary {
 public:
  Vocabulary(const Setting& vocab, Strings tokens, const std::vector<uint64_t>& ids);
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;

  int32_t Find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? kNoId : found->second;
  }
  // Of the token that the setting names, which must exist.
  int32_t IdOf(const Setting& token) const;
  std::optional<std::string_view> Token(int32_t id) const {
    if (id < 0 || id >= size() || places_[id] < 0) return std::nullopt;
    return tokens_[places_[id]];
  }

  int32_t count() const { return static_cast<int32_t>(tokens_.size()); }
  // One more than the largest id.
  int32_t size() const { return static_cast<int32_t>(places_.size()); }

 private:
  Strings tokens_;
  std::vector<int32_t> places_;  // Of each id among the tokens, or -1.
  absl::flat_hash_map<std::string_view, int32_t> ids_;
};

}  // namespace sluice::tokenizing
