#include "job/data/text/corpus/cuts.h"

#include <utf8proc.h>

#include <algorithm>
#include <optional>

#include "core/base/status.h"
#include "job/data/text/template/characters.h"
#include "job/data/text/template/object.h"

namespace sluice::corpus {
namespace {

constexpr int64_t kContextBytes = 128;
constexpr int kTriesPerCell = 8;

// Back to a character's start, as far as valid text could need.
int64_t AlignedBack(std::string_view bytes, int64_t at) {
  for (int steps = 0; steps < 3 && at > 0 && at < std::ssize(bytes) && jinja::ContinuesCharacter(bytes[at]);
       ++steps)
    --at;
  return at;
}

// The first letter of the Unicode category of the character that begins here; 'Z' for all white space.
char ClassAt(std::string_view bytes, int64_t at) {
  int32_t code = 0;
  if (utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()) + at, std::ssize(bytes) - at, &code) <
      0)
    return 'C';
  return code >= '\t' && code <= '\r' ? 'Z' : utf8proc_category_string(code)[0];
}

// Pre-tokenizers split at a word's end whatever came before it, unlike inside a run of digits or spaces.
bool EndsWord(std::string_view bytes, int64_t at) {
  if (const char next = ClassAt(bytes, at); next != 'Z' && next != 'P') return false;
  const char last = ClassAt(bytes, AlignedBack(bytes, at - 1));
  return last == 'L' || last == 'N';
}

// An added token or a merge may still span a word's end, so the tokenizer is asked.
absl::StatusOr<std::optional<Cut>> CutInCell(const LongText& text, int64_t cell) {
  if (cell == 0) return Cut();
  const int64_t origin = cell - 2 * kContextBytes;
  const int64_t end = std::min(cell + kCellBytes, text.bytes);
  ASSIGN_OR_RETURN(const std::string held, text.read(origin, std::min(end + 2 * kContextBytes, text.bytes)));
  const std::string_view bytes = held;
  for (int64_t at = cell - origin, tries = 0; at < end - origin && tries < kTriesPerCell; ++at) {
    if (!EndsWord(bytes, at)) continue;
    ++tries;
    const int64_t context = AlignedBack(bytes, at - kContextBytes);
    const auto before = text.encode(bytes.substr(context, at - context));
    const auto round = text.encode(bytes.substr(context, AlignedBack(bytes, at + kContextBytes) - context));
    // A fault in the text is left to the part that holds it.
    if (before.ok() && round.ok() && std::ranges::mismatch(*before, *round).in1 == before->end())
      return Cut{origin + at, origin + context, static_cast<int>(before->size())};
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::vector<Cut>> FindCuts(const LongText& text, int64_t begin, int64_t end) {
  std::vector<Cut> cuts;
  int64_t cell = begin;
  for (; cell == 0 || cell < text.bytes; cell += kCellBytes) {
    if (cell >= end && (cuts.empty() || cell - cuts.back().at > kMaxPartBytes)) break;
    ASSIGN_OR_RETURN(const std::optional<Cut> cut, CutInCell(text, cell));
    if (cut) cuts.push_back(*cut);
    if (cut && cell >= end) return cuts;
  }
  cuts.push_back({.at = std::min(cell, text.bytes)});
  return cuts;
}

absl::StatusOr<std::string> Unescaped(std::string_view literal) {
  ASSIGN_OR_RETURN(const jinja::Object text, jinja::ParseJson(absl::StrCat("\"", literal, "\"")));
  return text.string();
}

size_t FindLiteral(std::string_view line, std::string_view text) {
  for (size_t end = 0;; ++end) {
    const size_t begin = line.find('"', end) + 1;
    for (end = begin; line[end] != '"';) end += line[end] == '\\' ? 2 : 1;
    if (end - begin >= text.size() && Unescaped(line.substr(begin, end - begin)).value() == text)
      return begin;
  }
}

int64_t LiteralCursor::OffsetOf(int64_t place) {
  constexpr int64_t kEscapeBytes = 6;  // A character of four bytes takes two.
  while (place_ < place) {
    const bool escaped = literal_[offset_] == '\\';
    const bool coded = escaped && literal_[offset_ + 1] == 'u';
    const int64_t bytes = coded ? std::ssize(jinja::FirstCharacter(text_.substr(place_))) : 1;
    offset_ += coded ? (bytes == 4 ? 2 : 1) * kEscapeBytes : escaped ? 2 : 1;
    place_ += bytes;
  }
  return offset_;
}

}  // namespace sluice::corpus
