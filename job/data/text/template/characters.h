// UTF-8, with Python's classes of characters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::jinja {

inline bool ContinuesCharacter(char byte) { return (byte & 0xc0) == 0x80; }
// The offset of the first byte that is not UTF-8. All else here takes valid text.
std::optional<size_t> FindBadUtf8(std::string_view text);

// Of a text that is not empty.
std::string_view FirstCharacter(std::string_view text);
std::string_view LastCharacter(std::string_view text);

int32_t CodeOf(std::string_view character);
// Empty if no character has this code.
std::string CharacterOf(uint32_t code);

bool IsSpace(std::string_view character);
bool IsPrintable(std::string_view character);

std::string_view WithoutLeadingSpace(std::string_view text);
std::string_view WithoutTrailingSpace(std::string_view text);

}  // namespace sluice::jinja
