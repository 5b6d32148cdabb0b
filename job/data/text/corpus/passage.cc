#include "job/data/text/corpus/passage.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/data/text/corpus/cuts.h"
#include "job/data/text/template/characters.h"

namespace sluice::corpus {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr int64_t kReadAtOnce = 1 << 16;

std::string WithUnixLines(std::string_view text) { return absl::StrReplaceAll(text, {{"\r\n", "\n"}}); }

bool IsNamedAsJson(std::string_view path) {
  return std::ranges::any_of(std::array{".jsonl", ".ndjson", ".json"},
                             [&](const char* end) { return absl::EndsWithIgnoreCase(path, end); });
}

absl::StatusOr<Passage> PartBetween(const Cut& start, const Cut& end, int64_t text_bytes,
                                    Passage::Form form) {
  if (end.at - start.at > kMaxPartBytes)
    return Invalid("the text goes on for more than ", kMaxPartBytes, " bytes without the end of a word");
  return Passage{.offset = start.context,
                 .bytes = static_cast<uint32_t>(end.at - start.context),
                 .lead = static_cast<uint16_t>(start.lead),
                 .form = form,
                 .first = start.at == 0,
                 .last = end.at == text_bytes};
}

struct Scanner {
  const InputFile& file;
  const Encoder& encoder;
  TakePassage take;
  int64_t place = 0;  // For errors.

  absl::Status Take(const Passage& passage, std::string_view bytes) const {
    ASSIGN_OR_RETURN(const Encoded encoded, EncodePassage(passage, bytes, encoder));
    take(passage, bytes, encoded);
    return absl::OkStatus();
  }

  absl::Status ScanPlain(int64_t begin, int64_t end) {
    const auto read = [&](int64_t from, int64_t to) { return file.ReadRange(from, to); };
    const auto encode = [&](std::string_view text) { return encoder.Bare(WithUnixLines(text)); };
    ASSIGN_OR_RETURN(const std::vector<Cut> cuts, FindCuts({file.size(), read, encode}, begin, end));
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      place = cuts[i].at;
      ASSIGN_OR_RETURN(const Passage part,
                       PartBetween(cuts[i], cuts[i + 1], file.size(), Passage::Form::kPlain));
      ASSIGN_OR_RETURN(const std::string bytes, read(part.offset, part.offset + part.bytes));
      if (const size_t bad = std::min(jinja::FindBadUtf8(bytes).value_or(bytes.size()), bytes.find('\0'));
          bad < bytes.size()) {
        place = part.offset + static_cast<int64_t>(bad);
        return Invalid("it is not UTF-8 text, at byte ", place, " of the file");
      }
      RETURN_IF_ERROR(Take(part, bytes));
    }
    return absl::OkStatus();
  }

  // So that a row of a long text costs no more than one of a short text.
  absl::Status ScanLongLine(std::string_view line) const {
    ASSIGN_OR_RETURN(const std::string text, TextOfLine(line));
    const auto read = [&](int64_t from, int64_t to) -> absl::StatusOr<std::string> {
      return text.substr(from, to - from);
    };
    const auto encode = [&](std::string_view part) { return encoder.Bare(part); };
    ASSIGN_OR_RETURN(const std::vector<Cut> cuts,
                     FindCuts({std::ssize(text), read, encode}, 0, kMaxLineBytes));
    const auto start = static_cast<int64_t>(FindLiteral(line, text));
    const std::string_view literal = line.substr(start);
    LiteralCursor begins(literal, text);
    LiteralCursor ends(literal, text);
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      ASSIGN_OR_RETURN(Passage part,
                       PartBetween(cuts[i], cuts[i + 1], std::ssize(text), Passage::Form::kLiteral));
      const int64_t begin = begins.OffsetOf(cuts[i].context);
      part.offset = place + start + begin;
      part.bytes = ends.OffsetOf(cuts[i + 1].at) - begin;
      RETURN_IF_ERROR(Take(part, literal.substr(begin, part.bytes)));
    }
    return absl::OkStatus();
  }

  absl::Status ScanLines(int64_t begin, int64_t end) {
    // The byte before tells whether a line begins with the range.
    const int64_t origin = std::max<int64_t>(begin - 1, 0);
    ASSIGN_OR_RETURN(std::string held, file.ReadRange(origin, std::min(end, file.size())));
    const size_t first = begin == 0 ? 0 : held.find('\n') + 1;
    if (begin > 0 && first == 0) return absl::OkStatus();
    while (!held.ends_with('\n') &&
           origin + std::ssize(held) < std::min(file.size(), end + kMaxLineBytes + 1)) {
      const int64_t from = origin + std::ssize(held);
      ASSIGN_OR_RETURN(const std::string more,
                       file.ReadRange(from, std::min(from + kReadAtOnce, file.size())));
      held.append(more, 0, std::min(more.find('\n'), more.size()) + 1);
    }
    for (const std::string_view whole : absl::StrSplit(std::string_view(held).substr(first), '\n')) {
      const std::string_view line =
          absl::StripTrailingAsciiWhitespace(absl::StripPrefix(whole, kByteOrderMark));
      if (line.empty()) continue;
      place = origin + (line.data() - held.data());
      if (std::ssize(whole) > kMaxLineBytes)
        return Invalid("a line may have at most ", kMaxLineBytes, " bytes");
      const bool is_long = encoder.content() == Content::kTexts && line.size() > 2 * kCellBytes;
      RETURN_IF_ERROR(is_long ? ScanLongLine(line)
                              : Take({.offset = place, .bytes = static_cast<uint32_t>(line.size())}, line));
    }
    return absl::OkStatus();
  }
};

}  // namespace

absl::StatusOr<Encoded> EncodePassage(const Passage& passage, std::string_view bytes,
                                      const Encoder& encoder) {
  if (passage.form == Passage::Form::kLine) return encoder.Line(bytes);
  ASSIGN_OR_RETURN(const std::string text,
                   passage.form == Passage::Form::kLiteral
                       ? Unescaped(bytes)
                       : WithUnixLines(passage.first ? absl::StripPrefix(bytes, kByteOrderMark) : bytes));
  return encoder.Part(text, passage.lead, passage.first, passage.last);
}

absl::Status ScanPassages(const InputFile& file, int64_t begin, int64_t end, const Encoder& encoder,
                          TakePassage take) {
  Scanner scanner{file, encoder, take, begin};
  const bool plain = encoder.content() == Content::kTexts && !IsNamedAsJson(file.path());
  const absl::Status status = plain ? scanner.ScanPlain(begin, end) : scanner.ScanLines(begin, end);
  return status.ok() ? status : Annotate(PlaceInFile(file.path(), scanner.place), status);
}

std::string PlaceInFile(const std::string& path, int64_t offset) {
  const absl::StatusOr<std::unique_ptr<InputFile>> file = InputFile::Open(path);
  int64_t line = 1;
  for (int64_t at = 0; at < offset; at += kReadAtOnce) {
    const absl::StatusOr<std::string> bytes =
        file.ok() ? (*file)->ReadRange(at, std::min(at + kReadAtOnce, offset)) : file.status();
    if (!bytes.ok()) return path;
    line += std::ranges::count(*bytes, '\n');
  }
  return absl::StrCat(path, ":", line);
}

}  // namespace sluice::corpus
