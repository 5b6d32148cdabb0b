#include "job/data/text/tokenizer/vocabulary.h"

#include <string>
#include <utility>

namespace sluice::tokenizing {

Vocabulary::Vocabulary(const Setting& vocab, Strings tokens, const std::vector<uint64_t>& ids)
    : tokens_(std::move(tokens)) {
  constexpr size_t kMaxUnusedIds = 1 << 16;
  vocab.Knows({});  // An object, whose entries have gone to the tables.
  ids_.reserve(ids.size());
  for (int32_t i = 0; i < count() && vocab.ok(); ++i) {
    const uint64_t id = ids[i];
    if (id >= ids.size() + kMaxUnusedIds) {
      vocab.Refuse("gives ", Quoted(tokens_[i]), " the id ", id, ", but may leave only ", kMaxUnusedIds,
                   " ids unused");
      break;
    }
    if (id >= places_.size()) places_.resize(id + 1, -1);
    if (places_[id] >= 0)
      vocab.Refuse("gives the id ", id, " to both ", Quoted(tokens_[places_[id]]), " and ",
                   Quoted(tokens_[i]));
    if (!ids_.emplace(tokens_[i], id).second) vocab.Refuse("has ", Quoted(tokens_[i]), " twice");
    places_[id] = i;
  }
}

int32_t Vocabulary::IdOf(const Setting& token) const {
  const std::string text = token.Text();
  const int32_t id = Find(text);
  if (id == kNoId) token.Refuse("is ", Quoted(text), ", which is not in the vocabulary");
  return id;
}

}  // namespace sluice::tokenizing
