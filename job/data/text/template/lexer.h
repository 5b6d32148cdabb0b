// Cuts a template into text and the words of its tags, with Jinja's trim_blocks and lstrip_blocks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    kText,
    kName,
    kSymbol,  // Also "{{", "{%" and their ends.
    kString,  // With its escapes replaced.
    kInteger,
    kEnd,
  };
  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// The last is kEnd. Throws an Error, and leaves its `line`.
std::vector<Lexeme> Lex(std::string_view source, int& line);

}  // namespace sluice::jinja
