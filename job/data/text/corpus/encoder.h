// Makes tokens of a corpus's texts, lines and chats, by the rules of a model folder.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "job/data/text/template/chat_format.h"
#include "job/tokenizer.h"

namespace sluice::corpus {

using Ids = std::vector<int32_t>;
using Label = std::variant<int64_t, std::string>;

enum class Content : uint8_t { kTexts, kChats, kLabelledTexts };

struct Encoded {
  Ids ids;
  std::vector<bool> trained;  // For each id: whether it is a target of the one before.
  std::vector<int64_t> ends;  // Of the documents that end here.
  Label label;
};

// Any thread may use it. Errors do not say where the text is from.
class Encoder {
 public:
  // A chat or a labelled text may have `length` tokens.
  static absl::StatusOr<Encoder> Load(const std::string& folder, Content content, int64_t length);

  Content content() const { return content_; }
  int32_t padding() const { return padding_; }
  // Hashes of all that decides the ids, by the names "tokenizer" and "template".
  const std::map<std::string, uint64_t>& hashes() const { return hashes_; }

  // Without special tokens.
  absl::StatusOr<Ids> Bare(std::string_view text) const { return tokenizer_.Encode(text, false); }
  // Part of a text, less its `lead` first tokens. The `first` and `last` parts get the special tokens.
  absl::StatusOr<Encoded> Part(std::string_view text, int lead, bool first, bool last) const;
  absl::StatusOr<Encoded> Line(std::string_view line) const;

 private:
  Encoder(Tokenizer tokenizer, Content content, int64_t length)
      : tokenizer_(std::move(tokenizer)), content_(content), length_(length) {}
  absl::Status FindFrame(int32_t end_of_text);
  absl::StatusOr<Encoded> Labelled(const std::string& text, const jinja::Object& label) const;

  Tokenizer tokenizer_;
  Content content_;
  int64_t length_;
  std::optional<ChatFormat> chat_format_;
  Ids before_text_;
  Ids after_text_;
  int32_t padding_ = 0;
  std::map<std::string, uint64_t> hashes_;
};

// The "text" of a line of JSON.
absl::StatusOr<std::string> TextOfLine(std::string_view line);

// `name` is like "eos_token". Older folders, such as GPT-2's, have it only as an id in config.json.
absl::StatusOr<std::optional<int32_t>> SpecialId(const std::string& folder, const Tokenizer& tokenizer,
                                                 const std::string& name);

}  // namespace sluice::corpus
