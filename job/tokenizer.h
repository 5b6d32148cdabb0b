// Turns text into token ids and back, as Hugging Face's tokenizer.json describes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

namespace tokenizing {

struct Parts;

// What decoding remembers from token to token.
struct Progress {
  bool streaming = false;
  bool started = false;
  int64_t stripped = 0;  // Characters at the start. Negative once another has come.
  std::string held;      // Bytes that are not yet text.
};

}  // namespace tokenizing

// Byte-level BPE, BPE with byte fallback, or WordPiece. A file that needs anything else is refused, and its
// "truncation" and "padding" are not applied. Cheap to copy. Any threads may use one at once.
class Tokenizer {
 public:
  // Of a tokenizer.json.
  static absl::StatusOr<Tokenizer> Load(const std::string& path);
  static absl::StatusOr<Tokenizer> Parse(std::string_view json);

  // Invalid UTF-8 is an error that gives the byte's offset. With `add_special_tokens`, the post-processor's
  // are added. Those that the text spells out are found either way.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens = true) const;
  // Ids without a token give nothing, and bytes that form no character give U+FFFD.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens = false) const;

  // The id of a token, as the file spells it.
  std::optional<int32_t> Find(std::string_view token) const;
  // One more than the largest id.
  int64_t size() const;

 private:
  friend class TextStream;
  explicit Tokenizer(std::shared_ptr<const tokenizing::Parts> parts);

  std::shared_ptr<const tokenizing::Parts> parts_;
};

// For generation: the text that each further token adds after `context`, in constant time a token.
class TextStream {
 public:
  TextStream(Tokenizer tokenizer, std::span<const int32_t> context, bool skip_special_tokens = true);

  // Holds back the bytes of an unfinished character.
  std::string Add(int32_t id);
  // U+FFFD for what is still held back.
  std::string Finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  tokenizing::Progress progress_{.streaming = true};
};

}  // namespace sluice
