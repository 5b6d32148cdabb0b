#include "job/data/text/template/characters.h"

#include <utf8proc.h>

#include "job/data/text/tokenizer/unicode.h"

namespace sluice::jinja {

std::optional<size_t> FindBadUtf8(std::string_view text) {
  const size_t valid = tokenizing::ValidBytes(text);
  return valid < text.size() ? std::optional(valid) : std::nullopt;
}

std::string_view FirstCharacter(std::string_view text) {
  return text.substr(0, tokenizing::FirstCharacter(text).bytes);
}
std::string_view LastCharacter(std::string_view text) { return tokenizing::LastCharacter(text); }

int32_t CodeOf(std::string_view character) {
  return static_cast<int32_t>(tokenizing::FirstCharacter(character).code);
}

std::string CharacterOf(uint32_t code) {
  std::string character;
  if (utf8proc_codepoint_valid(static_cast<int32_t>(code))) tokenizing::AppendCharacter(code, character);
  return character;
}

// Python adds ASCII's four separators to Unicode's white space.
bool IsSpace(std::string_view character) {
  const int32_t code = CodeOf(character);
  return tokenizing::IsSpace(code) || (code >= 0x1c && code <= 0x1f);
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
