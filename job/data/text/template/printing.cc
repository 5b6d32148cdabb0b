// Values as text: Python's, or JSON.
#include <charconv>
#include <cmath>

#include "absl/strings/str_format.h"
#include "job/data/text/template/characters.h"
#include "job/data/text/template/object.h"

namespace sluice::jinja {
namespace {

std::string FloatText(double value) {
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), value, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

struct Printer {
  std::string& out;
  bool json = false;
  std::optional<int64_t> indent;
  bool ascii = false;

  // Empty for a character that stands for itself.
  std::string Escape(std::string_view character, char quote) const {
    const std::string_view named = json ? "\n\r\t\b\f" : "\n\r\t";
    if (character[0] == quote || character[0] == '\\') return {'\\', character[0]};
    if (const size_t at = named.find(character[0]); at != std::string_view::npos) return {'\\', "nrtbf"[at]};
    const int32_t code = CodeOf(character);
    if (json ? code >= ' ' && (!ascii || code <= '~') : IsPrintable(character)) return "";
    if (!json && code <= 0xff) return absl::StrFormat("\\x%02x", code);
    if (code <= 0xffff) return absl::StrFormat("\\u%04x", code);
    if (!json) return absl::StrFormat("\\U%08x", code);
    return absl::StrFormat("\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
  }

  void WriteString(std::string_view text) const {
    const auto has = [&](char letter) { return text.find(letter) != std::string_view::npos; };
    const std::string_view quote = json || (has('\'') && !has('"')) ? "\"" : "'";
    Append(out, quote);
    while (!text.empty()) {
      const std::string_view character = FirstCharacter(text);
      const std::string escape = Escape(character, quote[0]);
      Append(out, escape.empty() ? character : escape);
      text.remove_prefix(character.size());
    }
    Append(out, quote);
  }

  void BreakLine(int depth) const {
    if (!indent) return;
    Append(out, "\n");
    for (int64_t spaces = 0; depth > 0 && spaces / depth < *indent; ++spaces) Append(out, " ");
  }

  void WriteContainer(const Object& value, int depth) const {
    const bool dict = value.is(Object::Kind::kDict);
    const bool tuple = !json && value.is(Object::Kind::kTuple);
    const size_t size = dict ? value.entries().size() : value.items().size();
    Append(out, dict ? "{" : tuple ? "(" : "[");
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) Append(out, indent ? "," : ", ");
      BreakLine(depth + 1);
      if (dict) {
        WriteString(value.entries()[i].first);
        Append(out, ": ");
      }
      Write(dict ? value.entries()[i].second : value.items()[i], depth + 1);
    }
    if (size > 0) BreakLine(depth);
    Append(out, dict ? "}" : !tuple ? "]" : size == 1 ? ",)" : ")");
  }

  void Write(const Object& value, int depth) const {
    using enum Object::Kind;
    SpendSteps();
    switch (value.kind()) {
      case kNone:
        return Append(out, json ? "null" : "None");
      case kBool:
        return Append(out, value.IsTrue() ? (json ? "true" : "True") : (json ? "false" : "False"));
      case kInteger:
        return Append(out, absl::StrCat(value.integer()));
      case kFloat:
        return Append(out, FloatText(value.number()));
      case kString:
        return WriteString(value.string());
      case kList:
      case kTuple:
      case kDict:
        return WriteContainer(value, depth);
      default:
        Throw("cannot write ", value.Description(), json ? " as JSON" : " as text");
    }
  }
};

}  // namespace

void Print(const Object& value, std::string& out) {
  if (value.is(Object::Kind::kString)) return Append(out, value.string());
  if (value.defined()) Printer{out}.Write(value, 0);
}

std::string Printed(const Object& value) {
  std::string text;
  Print(value, text);
  return text;
}

std::string ToJson(const Object& value, std::optional<int64_t> indent, bool ascii) {
  std::string text;
  Printer{text, /*json=*/true, indent, ascii}.Write(value, 0);
  return text;
}

}  // namespace sluice::jinja
