// The steps of encoding, in their order. Each reader leaves its faults with the setting, and what it returns
// must not run after one. All text is valid UTF-8, and none that a step is given is empty.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "job/data/text/tokenizer/document.h"
#include "job/data/text/tokenizer/vocabulary.h"

namespace sluice::tokenizing {

struct Piece {
  std::string_view text;
  bool first;  // Whether it starts the whole text.

  Piece Part(size_t start, size_t bytes) const { return {text.substr(start, bytes), first && start == 0}; }
};
using TakePiece = absl::FunctionRef<void(Piece)>;

// Null if there is none.
using Normalizer = std::function<std::string(std::string_view)>;
Normalizer ReadNormalizer(const Setting& normalizer);

// Cuts a piece into words, and may respell them.
using PreTokenizer = std::function<void(Piece, TakePiece)>;
PreTokenizer ReadPreTokenizer(const Setting& pre_tokenizer);

// Appends a word's ids. It may refer to the vocabulary.
using WordModel = absl::AnyInvocable<void(std::string_view, std::vector<int32_t>&) const>;
WordModel ReadBpe(const Setting& model, const Vocabulary& vocabulary, const Strings& merges);
WordModel ReadWordPiece(const Setting& model, const Vocabulary& vocabulary);

// The special tokens round a text.
struct Frame {
  std::vector<int32_t> before, after;
};
Frame ReadPostProcessor(const Setting& post_processor, int64_t largest_id);

// What several steps have in common with their decoders.
struct Respelling {
  std::string from, to;  // One character each.
};
Respelling ReadReplace(const Setting& step);

struct Metaspace {
  enum class Prepend : uint8_t { kNever, kFirst, kAlways };
  std::string mark;
  Prepend prepend;
  bool split;
};
Metaspace ReadMetaspace(const Setting& step);

inline void CheckByteLevel(const Setting& step) {
  step.Knows({"add_prefix_space", "trim_offsets", "use_regex"});
}

}  // namespace sluice::tokenizing
