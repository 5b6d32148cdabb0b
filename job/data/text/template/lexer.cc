#include "job/data/text/template/lexer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "job/data/text/template/characters.h"
#include "job/data/text/template/object.h"

namespace sluice::jinja {
namespace {

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Lexeme> Run() {
    if (const std::optional<size_t> bad = FindBadUtf8(rest_)) {
      Take(*bad);
      Throw("it is not UTF-8");
    }
    for (ReadText(); !rest_.empty(); ReadText()) {
      const std::string_view opening = Take(2);
      if (!Skip("-")) Skip("+");
      if (opening == "{#") {
        SkipComment();
      } else {
        ReadTag(opening);
      }
    }
    Add(Lexeme::Kind::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  std::string_view Take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }
  bool Skip(std::string_view start) { return rest_.starts_with(start) && !Take(start.size()).empty(); }
  void SkipSpace() { Take(rest_.size() - WithoutLeadingSpace(rest_).size()); }
  void Add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  // Up to the next tag.
  void ReadText() {
    const bool begins_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    const auto tag = std::ranges::adjacent_find(rest_, [](char first, char second) {
      return first == '{' && (second == '{' || second == '%' || second == '#');
    });
    std::string_view text = Take(tag - rest_.begin());
    const char sign = rest_.size() > 2 ? rest_[2] : ' ';
    if (sign == '-') {
      text = WithoutTrailingSpace(text);
    } else if (!rest_.empty() && rest_[1] != '{' && sign != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || begins_line) && WithoutLeadingSpace(text.substr(last_line)).empty())
        text = text.substr(0, last_line);
    }
    if (!text.empty()) Add(Lexeme::Kind::kText, text);
  }

  // With the white space that the end of a tag takes.
  bool SkipClosing(std::string_view closing) {
    const bool block = closing != "}}";
    if (Skip(absl::StrCat("-", closing))) {
      SkipSpace();
      return true;
    }
    if (block && Skip(absl::StrCat("+", closing))) return true;
    if (!Skip(closing)) return false;
    if (block) Skip("\n");
    return true;
  }

  void SkipComment() {
    if (rest_.find("#}") == std::string_view::npos) Throw("a comment is not closed");
    while (!SkipClosing("#}")) Take(1);
  }

  void ReadTag(std::string_view opening) {
    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    Add(Lexeme::Kind::kSymbol, opening);
    for (int braces = 0;;) {
      SkipSpace();
      if (const int line = line_; braces == 0 && SkipClosing(closing))
        return lexemes_.push_back({Lexeme::Kind::kSymbol, std::string(closing), line});
      if (rest_.empty()) Throw("\"", opening, "\" is not closed");
      braces += static_cast<int>(rest_[0] == '{') - static_cast<int>(rest_[0] == '}' && braces > 0);
      ReadWord();
    }
  }

  void ReadWord() {
    if (rest_[0] == '"' || rest_[0] == '\'') return ReadString();
    const bool number = absl::ascii_isdigit(rest_[0]);
    const auto end = std::ranges::find_if_not(rest_, [&](char next) {
      return absl::ascii_isalnum(next) || next == '_' || (number && next == '.');
    });
    if (end != rest_.begin())
      return Add(number ? Lexeme::Kind::kInteger : Lexeme::Kind::kName, Take(end - rest_.begin()));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (Skip(pair)) return Add(Lexeme::Kind::kSymbol, pair);
    }
    Add(Lexeme::Kind::kSymbol, Take(FirstCharacter(rest_).size()));
  }

  void ReadString() {
    const int first_line = line_;
    const std::string_view quote = Take(1);
    std::string text;
    while (!Skip(quote)) {
      if (rest_.size() < 2) {
        line_ = first_line;
        Throw("a string is not closed");
      }
      text += Skip("\\") ? ReadEscape() : Take(1);
    }
    Add(Lexeme::Kind::kString, text);
  }

  std::string ReadEscape() {
    const std::string_view letter = Take(FirstCharacter(rest_).size());
    if (letter == "\n") return "";
    if (const size_t at = std::string_view("\\'\"abfnrtv").find(letter); at != std::string_view::npos)
      return {"\\'\"\a\b\f\n\r\t\v"[at]};
    if (const size_t at = std::string_view("xuU").find(letter); at != std::string_view::npos) {
      const std::string_view digits = Take(2 << at);
      uint32_t code = 0;
      if (!std::ranges::all_of(digits, absl::ascii_isxdigit) || !absl::SimpleHexAtoi(digits, &code) ||
          CharacterOf(code).empty())
        Throw("the escape \"\\", letter, "\" has no character's code after it");
      return CharacterOf(code);
    }
    if (letter.size() > 1 || letter == "N" || absl::ascii_isdigit(letter[0]))
      Throw("the escape \"\\", letter, "\" is not supported");
    return absl::StrCat("\\", letter);
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> Lex(std::string_view source, int& line) {
  std::string lines = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (lines.ends_with('\n')) lines.pop_back();
  line = 1;
  return Lexer(lines, line).Run();
}

}  // namespace sluice::jinja
