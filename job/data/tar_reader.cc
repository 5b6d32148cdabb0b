#include "job/data/tar_reader.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr int64_t kBlock = 512;
constexpr int64_t kMaxExtensionBytes = 1 << 20;
// Writers pad an archive to a whole record, which is mostly 10 KiB.
constexpr int64_t kMaxZeros = 1 << 22;

struct Field {
  size_t offset;
  size_t size;

  std::string_view In(std::string_view header) const { return header.substr(offset, size); }
};
constexpr Field kName{0, 100};
constexpr Field kSize{124, 12};
constexpr Field kChecksum{148, 8};
constexpr Field kType{156, 1};
constexpr Field kMagic{257, 6};
constexpr Field kPrefix{345, 155};

std::string_view UpToZero(std::string_view text) { return text.substr(0, text.find('\0')); }

// Octal, or base 256 after a first byte of 0x80.
std::optional<int64_t> ParseNumber(std::string_view field) {
  constexpr int64_t kTooLarge = int64_t{1} << 54;
  const bool binary = field[0] == '\x80';
  const int base = binary ? 256 : 8;
  int64_t number = 0;
  for (const char byte : binary ? field.substr(1) : absl::StripAsciiWhitespace(UpToZero(field))) {
    const int digit = static_cast<uint8_t>(byte) - (binary ? 0 : '0');
    if (digit < 0 || digit >= base || number >= kTooLarge) return std::nullopt;
    number = number * base + digit;
  }
  return number;
}

// The sum counts its own field as spaces. Some old writers summed signed bytes.
bool ChecksumHolds(std::string_view header) {
  int sum = ' ' * static_cast<int>(kChecksum.size);
  int high_bytes = 0;
  for (const std::string_view part :
       {header.substr(0, kChecksum.offset), header.substr(kChecksum.offset + kChecksum.size)}) {
    for (const char byte : part) {
      sum += static_cast<uint8_t>(byte);
      high_bytes += static_cast<uint8_t>(byte) >> 7;
    }
  }
  const std::optional<int64_t> stated = ParseNumber(kChecksum.In(header));
  return stated == sum || stated == sum - 256 * high_bytes;
}

std::string NameIn(std::string_view header) {
  // GNU's magic ends with a space, and its headers keep other things where POSIX has the prefix.
  const std::string_view prefix = UpToZero(kMagic.In(header)) == "ustar" ? UpToZero(kPrefix.In(header)) : "";
  return absl::StrCat(prefix, prefix.empty() ? "" : "/", UpToZero(kName.In(header)));
}

absl::Status NotTar(const std::string& path, std::string_view start) {
  if (start.empty()) return Invalid(path, " is empty");
  return Invalid(path,
                 " is not a tar file: it begins with no whole, valid header; shards are read at random, ",
                 "so they must not be compressed");
}

// What extension headers say of the member that follows them.
struct Overrides {
  std::string name;
  std::optional<int64_t> size;
  bool sparse = false;
};

// Each record is "LENGTH KEY=VALUE\n", and the length counts all of it.
bool ParsePaxRecords(std::string_view records, Overrides& overrides) {
  while (!records.empty() && records[0] != '\0') {
    const size_t space = records.find(' ');
    const size_t equals = records.find('=', space);
    size_t length = 0;
    if (!absl::SimpleAtoi(records.substr(0, space), &length) || length > records.size() || equals >= length ||
        records[length - 1] != '\n') {
      return false;
    }
    const std::string_view key = records.substr(space + 1, equals - space - 1);
    const std::string_view value = records.substr(equals + 1, length - equals - 2);
    if (key == "path") overrides.name = UpToZero(value);
    if (key.starts_with("GNU.sparse.")) overrides.sparse = true;
    if (key == "size" && !value.empty()) {
      if (!absl::SimpleAtoi(value, &overrides.size.emplace()) || *overrides.size < 0) return false;
    }
    records.remove_prefix(length);
  }
  return true;
}

}  // namespace

absl::StatusOr<std::string_view> TarReader::Peek(int64_t offset, int64_t size) {
  // Between two large images one small read finds all the headers. While members are small, the reads grow.
  constexpr int64_t kLeast = 1 << 13;
  constexpr int64_t kMost = 1 << 18;
  const int64_t window_end = window_start_ + std::ssize(window_);
  if (offset < window_start_ || offset + size > window_end) {
    const int64_t ahead =
        offset - window_end < kLeast ? std::clamp(2 * std::ssize(window_), kLeast, kMost) : kLeast;
    window_start_ = offset;
    window_.resize(std::min(std::max(size, ahead), file_.size() - offset));
    RETURN_IF_ERROR(file_.Read(offset, std::ssize(window_), window_.data()));
  }
  return std::string_view(window_).substr(offset - window_start_, size);
}

absl::Status TarReader::Damaged(std::string_view problem) const {
  return Invalid(file_.path(), " is damaged: the tar header at byte ", next_, " ", problem);
}

absl::StatusOr<std::string_view> TarReader::NextHeader() {
  for (const int64_t start = next_; next_ - start <= kMaxZeros; next_ += kBlock) {
    std::string_view block;
    if (next_ < file_.size()) {
      ASSIGN_OR_RETURN(block, Peek(next_, std::min(kBlock, file_.size() - next_)));
    }
    const bool whole = std::ssize(block) == kBlock;
    const bool zeros = block.find_first_not_of('\0') == std::string_view::npos;
    if (whole && zeros) continue;
    if (whole && ChecksumHolds(block)) return block;
    if (next_ == 0) return NotTar(file_.path(), block);
    if (whole) return Damaged("has a wrong checksum");
    if (zeros && next_ > start) return std::string_view();
    return Invalid(file_.path(), " is cut short: it ends at byte ", file_.size(),
                   ", without the zeros that end a tar file");
  }
  return Invalid(file_.path(), " has over ", kMaxZeros, " zeros in place of a tar header, up to byte ", next_,
                 ", as an unfinished download may have");
}

absl::StatusOr<std::optional<TarMember>> TarReader::Next() {
  constexpr std::string_view kExtensions = "xXgLK";
  constexpr std::string_view kWithoutData = "123456";
  Overrides overrides;
  while (true) {
    ASSIGN_OR_RETURN(const std::string_view header, NextHeader());
    if (header.empty()) return std::nullopt;
    const char type = kType.In(header)[0];
    const bool extension = kExtensions.find(type) != std::string_view::npos;
    std::optional<int64_t> size =
        overrides.size && !extension ? overrides.size : ParseNumber(kSize.In(header));
    if (kWithoutData.find(type) != std::string_view::npos) size = 0;
    if (!size) return Damaged("has no valid size");
    TarMember member{.name = overrides.name.empty() ? NameIn(header) : overrides.name,
                     .regular = type == '0' || type == '\0' || type == '7',
                     .offset = next_ + kBlock,
                     .size = *size};
    if (type == 'S' || overrides.sparse) {
      return Invalid(file_.path(), ": ", member.name, " is stored with holes; pack it without --sparse");
    }
    if (member.size > file_.size() - member.offset) {
      return Invalid(file_.path(), " is cut short: it holds ", file_.size() - member.offset, " of the ",
                     member.size, " bytes of ", member.name);
    }
    if (type == 'L' || type == 'x' || type == 'X') {
      if (member.size > kMaxExtensionBytes) {
        return Damaged(absl::StrCat("has an extension of over ", kMaxExtensionBytes, " bytes"));
      }
      ASSIGN_OR_RETURN(const std::string_view text, Peek(member.offset, member.size));
      if (type == 'L') overrides.name = UpToZero(text);
      if (type != 'L' && !ParsePaxRecords(text, overrides)) return Damaged("has a malformed pax record");
    }
    next_ = member.offset + (member.size + kBlock - 1) / kBlock * kBlock;
    if (extension) continue;
    if (type != '5' && !member.name.ends_with('/')) return member;
    overrides = {};
  }
}

}  // namespace sluice
