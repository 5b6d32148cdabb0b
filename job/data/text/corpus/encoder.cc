#include "job/data/text/corpus/encoder.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/data/changes.h"
#include "job/data/text/corpus/chats.h"

namespace sluice::corpus {
namespace {

using jinja::Object;

absl::StatusOr<Object> ObjectOfLine(std::string_view line) {
  absl::StatusOr<Object> object = jinja::ParseJson(line);
  if (!object.ok()) return Invalid(object.status().message(), "; each line must be one whole JSON object");
  if (!object->is(Object::Kind::kDict))
    return Invalid("the line is ", object->Description(), ", not a JSON object");
  return object;
}

absl::StatusOr<std::string> TextOf(const Object& line) {
  const Object text = line.Member("text");
  if (!text.defined() && line.Member("messages").defined())
    return Invalid(R"(missing key "text"; the source for "messages" is `chat`)");
  return text.is(Object::Kind::kString) ? absl::StatusOr<std::string>(text.string())
                                        : WrongMember("text", text, "a string");
}

}  // namespace

absl::StatusOr<std::optional<int32_t>> SpecialId(const std::string& folder, const Tokenizer& tokenizer,
                                                 const std::string& name) {
  ASSIGN_OR_RETURN(const Object tokens, ReadSpecialTokens(folder));
  if (const Object token = tokens.Member(name); token.given()) {
    if (const std::optional<int32_t> id = tokenizer.Find(token.string())) return id;
    return Invalid(folder, ": the ", name, " \"", token.string(), "\" is not in tokenizer.json");
  }
  ASSIGN_OR_RETURN(const Object config, ReadSettings(folder, "config.json"));
  Object id = config.Member(name + "_id");
  if (id.has_items() && id.IsTrue()) id = Object(id.items().front());
  // Some say "none" with -1.
  if (!id.is(Object::Kind::kInteger) || id.integer() < 0 || id.integer() >= tokenizer.size())
    return std::nullopt;
  return static_cast<int32_t>(id.integer());
}

absl::StatusOr<std::string> TextOfLine(std::string_view line) {
  ASSIGN_OR_RETURN(const Object object, ObjectOfLine(line));
  return TextOf(object);
}

absl::StatusOr<Encoder> Encoder::Load(const std::string& folder, Content content, int64_t length) {
  const std::string path = std::filesystem::path(folder) / "tokenizer.json";
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Load(path));
  ASSIGN_OR_RETURN(const std::optional<int32_t> eos, SpecialId(folder, tokenizer, "eos_token"));
  ASSIGN_OR_RETURN(const std::optional<int32_t> pad, SpecialId(folder, tokenizer, "pad_token"));
  Encoder encoder(std::move(tokenizer), content, length);
  encoder.padding_ = pad.value_or(eos.value_or(0));
  if (content == Content::kTexts) {
    if (!eos)
      return Invalid(folder,
                     " names no token to end a text with: no eos_token in tokenizer_config.json, and no ",
                     "eos_token_id in config.json");
    RETURN_IF_ERROR(encoder.FindFrame(*eos));
  } else if (content == Content::kChats) {
    ASSIGN_OR_RETURN(encoder.chat_format_, ChatFormat::Load(folder));
    encoder.hashes_["template"] = encoder.chat_format_->hash();
  }
  ASSIGN_OR_RETURN(WatchedFile file, WatchedFile::Open(path));
  RETURN_IF_ERROR(file.Load());
  encoder.hashes_["tokenizer"] = StableHash(
      absl::StrCat(file.digest(), " ", encoder.padding_, " ", absl::StrJoin(encoder.after_text_, " ")));
  return encoder;
}

absl::Status Encoder::FindFrame(int32_t end_of_text) {
  ASSIGN_OR_RETURN(const Ids bare, Bare("a"));
  ASSIGN_OR_RETURN(const Ids framed, tokenizer_.Encode("a", /*add_special_tokens=*/true));
  const auto text = std::ranges::find_end(framed, bare);
  before_text_.assign(framed.begin(), text.begin());
  after_text_.assign(text.end(), framed.end());
  if (after_text_.empty() || after_text_.back() != end_of_text) after_text_.push_back(end_of_text);
  return absl::OkStatus();
}

absl::StatusOr<Encoded> Encoder::Part(std::string_view text, int lead, bool first, bool last) const {
  Encoded part;
  ASSIGN_OR_RETURN(part.ids, Bare(text));
  Ids& ids = part.ids;
  ids.erase(ids.begin(), ids.begin() + std::min<int64_t>(lead, std::ssize(ids)));
  if (first) ids.insert(ids.begin(), before_text_.begin(), before_text_.end());
  if (last) ids.insert(ids.end(), after_text_.begin(), after_text_.end());
  if (last) part.ends = {std::ssize(ids)};
  part.trained.assign(ids.size(), true);
  return part;
}

absl::StatusOr<Encoded> Encoder::Labelled(const std::string& text, const Object& label) const {
  Encoded sample;
  if (label.is(Object::Kind::kInteger)) {
    sample.label = label.integer();
  } else if (label.is(Object::Kind::kString)) {
    sample.label = label.string();
  } else {
    return WrongMember("label", label, "an integer or a string");
  }
  ASSIGN_OR_RETURN(sample.ids, tokenizer_.Encode(text, /*add_special_tokens=*/true));
  if (sample.ids.empty()) return Invalid("the text has no tokens");
  RETURN_IF_ERROR(CheckFits("text", std::ssize(sample.ids), length_));
  sample.trained.resize(sample.ids.size());
  sample.ends = {std::ssize(sample.ids)};
  return sample;
}

absl::StatusOr<Encoded> Encoder::Line(std::string_view line) const {
  ASSIGN_OR_RETURN(const Object object, ObjectOfLine(line));
  if (content_ == Content::kChats) return EncodeChat(object, *chat_format_, tokenizer_, length_);
  ASSIGN_OR_RETURN(const std::string text, TextOf(object));
  if (content_ == Content::kLabelledTexts) return Labelled(text, object.Member("label"));
  return Part(text, /*lead=*/0, /*first=*/true, /*last=*/true);
}

}  // namespace sluice::corpus
