#include "job/data/text/template/characters.h"

#include <utf8proc.h>

namespace sluice::jinja {
namespace {

// The length of the first character, or below 0 if there is no valid one.
int64_t DecodeFirst(std::string_view text, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
}

}  // namespace

std::optional<size_t> FindBadUtf8(std::string_view text) {
  int32_t code = 0;
  for (size_t at = 0; at < text.size();) {
    const int64_t length = (text[at] & 0x80) == 0 ? 1 : DecodeFirst(text.substr(at), code);
    if (length < 0) return at;
    at += length;
  }
  return std::nullopt;
}

std::string_view FirstCharacter(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && ContinuesCharacter(text[end])) ++end;
  return text.substr(0, end);
}

std::string_view LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && ContinuesCharacter(text[start])) --start;
  return text.substr(start);
}

int32_t CodeOf(std::string_view character) {
  int32_t code = 0;
  DecodeFirst(character, code);
  return code;
}

std::string CharacterOf(uint32_t code) {
  if (!utf8proc_codepoint_valid(static_cast<int32_t>(code))) return "";
  uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(static_cast<int32_t>(code), bytes)};
}

bool IsSpace(std::string_view character) {
  const utf8proc_property_t& about = *utf8proc_get_property(CodeOf(character));
  return about.category == UTF8PROC_CATEGORY_ZS || about.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         about.bidi_class == UTF8PROC_BIDI_CLASS_B || about.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool IsPrintable(std::string_view character) {
  const char group = utf8proc_category_string(CodeOf(character))[0];
  return character == " " || (group != 'C' && group != 'Z');
}

std::string_view WithoutLeadingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(FirstCharacter(text))) text.remove_prefix(FirstCharacter(text).size());
  return text;
}

std::string_view WithoutTrailingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(LastCharacter(text))) text.remove_suffix(LastCharacter(text).size());
  return text;
}

}  // namespace sluice::jinja
