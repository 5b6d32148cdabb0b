// Byte-pair encoding: a word starts as its characters, and the pair of the lowest rank merges until none can.
#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <functional>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/unicode.h"

namespace sluice::tokenizing {
namespace {

class Bpe {
 public:
  Bpe(const Setting& model, const Vocabulary& vocabulary, const Strings& merges)
      : vocabulary_(vocabulary),
        fuse_unknown_(model["fuse_unk"].Flag(false)),
        ignore_merges_(model["ignore_merges"].Flag(false)),
        unknown_(model["unk_token"].IsNull() ? kNoId : vocabulary.IdOf(model["unk_token"])),
        ends_(vocabulary.size()),
        merges_into_itself_(vocabulary.size()) {
    const bool byte_fallback = model["byte_fallback"].Flag(false);
    for (int byte = 0; byte < 256; ++byte)
      byte_ids_[byte] = byte_fallback ? vocabulary.Find(absl::StrFormat("<0x%02X>", byte)) : kNoId;
    short_ids_.fill(kNoId);
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
      const std::string_view token = vocabulary.Token(id).value_or("");
      if (token.empty()) continue;
      ends_[id] = {static_cast<uint8_t>(token.front()), static_cast<uint8_t>(token.back())};
      const Character first = FirstCharacter(token);
      if (first.bytes == token.size() && first.code < short_ids_.size()) short_ids_[first.code] = id;
    }
    ReadMerges(model["merges"], merges);
  }

  void operator()(std::string_view word, std::vector<int32_t>& ids) const {
    const int32_t whole = vocabulary_.Find(word);
    if (whole != kNoId && (ignore_merges_ || merges_into_itself_[whole].load(std::memory_order_relaxed)))
      return ids.push_back(whole);
    const size_t start = ids.size();
    AppendCharacters(word, ids);
    // Each stretch that no merge can leave is merged alone. Llama 2 takes a whole text for one word.
    size_t kept = start;
    for (size_t begin = start, end = start + 1; end <= ids.size(); ++end) {
      if (end < ids.size() && joined_[Seam(ids[end - 1], ids[end])]) continue;
      kept += Merge(std::span(ids).subspan(begin, end - begin), &ids[kept]);
      begin = end;
    }
    ids.resize(kept);
    if (kept == start + 1 && ids.back() == whole)
      merges_into_itself_[whole].store(true, std::memory_order_relaxed);
  }

 private:
  struct Rule {
    int32_t rank = -1;
    int32_t merged = kNoId;
  };
  struct Symbol {
    int32_t id;
    uint32_t width = 1;  // In characters, as is the next.
    uint32_t previous_width = 1;
    Rule with_next;
  };
  struct Ends {
    uint8_t first, last;
  };

  static uint64_t Pair(int32_t left, int32_t right) {
    return uint64_t{static_cast<uint32_t>(left)} << 32 | right;
  }
  size_t Seam(int32_t left, int32_t right) const { return ends_[left].last << 8 | ends_[right].first; }

  void ReadMerges(const Setting& setting, const Strings& merges) {
    setting.Items();  // A list, whose entries have gone to the tables.
    rules_.reserve(merges.size() / 2);
    std::string both;
    for (size_t rank = 0; rank < merges.size() / 2; ++rank) {
      both.assign(merges[2 * rank]).append(merges[2 * rank + 1]);
      const std::array<std::string_view, 3> tokens = {merges[2 * rank], merges[2 * rank + 1], both};
      std::array<int32_t, 3> ids{};
      for (int i = 0; i < 3; ++i) {
        ids[i] = vocabulary_.Find(tokens[i]);
        if (ids[i] == kNoId)
          return setting.Refuse("needs ", Quoted(tokens[i]), " for merge ", rank,
                                ", but the vocabulary lacks it");
      }
      rules_[Pair(ids[0], ids[1])] = {static_cast<int32_t>(rank), ids[2]};
      joined_.set(Seam(ids[0], ids[1]));
    }
  }

  // A character without a token becomes its bytes' tokens, or else the unknown one, or else nothing. As in
  // Hugging Face's, an unknown token waits for the next character that is not spelled in bytes.
  void AppendCharacters(std::string_view word, std::vector<int32_t>& ids) const {
    const auto id_of_byte = [this](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
    bool waiting = false;
    while (!word.empty()) {
      const Character first = FirstCharacter(word);
      const std::string_view bytes = word.substr(0, first.bytes);
      word.remove_prefix(first.bytes);
      const int32_t id = first.code < short_ids_.size() ? short_ids_[first.code] : vocabulary_.Find(bytes);
      if (id != kNoId) {
        if (std::exchange(waiting, false)) ids.push_back(unknown_);
        ids.push_back(id);
      } else if (std::ranges::count(bytes, kNoId, id_of_byte) == 0) {
        for (const char byte : bytes) ids.push_back(id_of_byte(byte));
      } else if (unknown_ != kNoId && std::exchange(waiting, true) && !fuse_unknown_) {
        ids.push_back(unknown_);
      }
    }
    if (waiting) ids.push_back(unknown_);
  }

  // Returns how many ids it wrote to `result`, which may overlap `ids`.
  size_t Merge(std::span<const int32_t> ids, int32_t* result) const {
    if (ids.size() == 1) {
      *result = ids[0];
      return 1;
    }
    constexpr int kPlaceBits = 64 - kValueBits;
    absl::InlinedVector<Symbol, 32> symbols(ids.size());
    absl::InlinedVector<uint64_t, 64> heap;  // Ranks, then places.
    const auto consider = [&](size_t place) {
      Symbol& symbol = symbols[place];
      const size_t next = place + symbol.width;
      const auto rule = next < ids.size() ? rules_.find(Pair(symbol.id, symbols[next].id)) : rules_.end();
      symbol.with_next = rule == rules_.end() ? Rule() : rule->second;
      if (rule == rules_.end()) return;
      heap.push_back(static_cast<uint64_t>(rule->second.rank) << kPlaceBits | place);
      std::ranges::push_heap(heap, std::greater());
    };
    for (size_t i = 0; i < ids.size(); ++i) symbols[i].id = ids[i];
    for (size_t i = 0; i < ids.size(); ++i) consider(i);
    while (!heap.empty()) {
      const auto rank = static_cast<int32_t>(heap[0] >> kPlaceBits);
      const size_t place = heap[0] << kValueBits >> kValueBits;
      std::ranges::pop_heap(heap, std::greater());
      heap.pop_back();
      Symbol& symbol = symbols[place];
      if (symbol.with_next.rank != rank) continue;  // One of the two has merged since.
      Symbol& next = symbols[place + symbol.width];
      next.with_next = {};
      symbol.id = symbol.with_next.merged;
      symbol.width += next.width;
      if (place + symbol.width < ids.size()) symbols[place + symbol.width].previous_width = symbol.width;
      if (place > 0) consider(place - symbol.previous_width);
      consider(place);
    }
    size_t count = 0;
    for (size_t i = 0; i < ids.size(); i += symbols[i].width) result[count++] = symbols[i].id;
    return count;
  }

  const Vocabulary& vocabulary_;
  bool fuse_unknown_;
  bool ignore_merges_;
  int32_t unknown_;
  std::array<int32_t, 256> byte_ids_;
  std::array<int32_t, 0x800> short_ids_;  // Of the characters of one or two bytes.
  absl::flat_hash_map<uint64_t, Rule> rules_;
  std::vector<Ends> ends_;       // Each token's first and last byte.
  std::bitset<1 << 16> joined_;  // The two bytes that meet in each merge.
  // Learned as words come. Most words are such a token, so no other cache is needed.
  mutable std::vector<std::atomic<bool>> merges_into_itself_;
};

}  // namespace

WordModel ReadBpe(const Setting& model, const Vocabulary& vocabulary, const Strings& merges) {
  model.Knows({"vocab", "merges", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "dropout",
               "continuing_subword_prefix", "end_of_word_suffix"});
  model["dropout"].Requires("0");
  model["continuing_subword_prefix"].Requires(R"("")");
  model["end_of_word_suffix"].Requires(R"("")");
  return Bpe(model, vocabulary, merges);
}

}  // namespace sluice::tokenizing
