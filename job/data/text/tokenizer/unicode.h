// UTF-8, and what Hugging Face's tokenizers know of each character.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice::tokenizing {

inline constexpr char32_t kReplacement = 0xFFFD;

struct Character {
  char32_t code;
  uint32_t bytes;
};

// Of valid UTF-8 that is not empty.
inline Character FirstCharacter(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const uint32_t bytes = 2 + (lead >= 0xE0) + (lead >= 0xF0);
  char32_t code = lead & (0x7F >> bytes);
  for (uint32_t i = 1; i < bytes; ++i) code = code << 6 | (text[i] & 0x3F);
  return {code, bytes};
}

// Removes it too.
inline char32_t TakeCharacter(std::string_view& text) {
  const Character first = FirstCharacter(text);
  text.remove_prefix(first.bytes);
  return first.code;
}

// The end of valid UTF-8 that is not empty.
std::string_view LastCharacter(std::string_view text);
void AppendCharacter(char32_t code, std::string& text);

// The length of the longest start that is valid UTF-8.
size_t ValidBytes(std::string_view bytes);
// How many of the first bytes could be those of one character.
size_t PlausibleBytes(std::string_view bytes);

bool IsSpace(char32_t code);
bool IsNumber(char32_t code);

// BERT's classes, which Hugging Face takes from Unicode 8.
bool IsControl(char32_t code);
bool IsAccent(char32_t code);
bool IsPunctuation(char32_t code);

void AppendLowercase(char32_t code, std::string& text);

enum class Form : uint8_t { kComposed, kDecomposed };
// NFC or NFD, which Hugging Face takes from Unicode 9.
std::string InForm(Form form, std::string_view text);

// Byte-level BPE spells each byte as one printable character.
void AppendByteLetters(std::string_view bytes, std::string& letters);
// Appends the token itself if it has any other character.
void AppendLetterBytes(std::string_view token, std::string& bytes);

}  // namespace sluice::tokenizing
