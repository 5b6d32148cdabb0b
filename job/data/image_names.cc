#include "job/data/image_names.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/hash.h"

namespace sluice {
namespace {

constexpr std::string_view kImageExtensions[] = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp"};
constexpr std::string_view kOtherImageExtensions[] = {
    "arw", "avif", "cr2", "cr3", "dcm", "dng", "exr", "gif", "heic", "heif", "ico", "jp2",
    "jxl", "nef",  "pbm", "pgm", "pnm", "ppm", "psd", "svg", "tga",  "tif",  "tiff"};
constexpr std::string_view kLitter[] = {"__MACOSX",   "__pycache__",  "Thumbs.db",
                                        "lost+found", "$RECYCLE.BIN", "System Volume Information",
                                        "@eaDir"};

bool IsAmong(std::span<const std::string_view> words, std::string_view word) {
  return std::ranges::any_of(words,
                             [&](std::string_view each) { return absl::EqualsIgnoreCase(each, word); });
}

}  // namespace

bool IsImageExtension(std::string_view extension) { return IsAmong(kImageExtensions, extension); }

bool IsOtherImageExtension(std::string_view extension) { return IsAmong(kOtherImageExtensions, extension); }

bool IsDoubtfulExtension(std::string_view extension) {
  const auto begins_with = [&](std::string_view each) { return absl::StartsWithIgnoreCase(extension, each); };
  return extension.empty() || std::ranges::any_of(kImageExtensions, begins_with);
}

std::string ImageExtensions() { return absl::StrCat(".", absl::StrJoin(kImageExtensions, ", .")); }

bool IsLitter(std::string_view name) { return name.starts_with('.') || IsAmong(kLitter, name); }

void NameList::Add(std::string_view name) {
  starts_.push_back(std::ssize(pool_));
  pool_.append(name).push_back('\0');
}

void NameList::SortFrom(int64_t first) {
  std::sort(starts_.begin() + first, starts_.end(),
            [&](int64_t a, int64_t b) { return std::strcmp(&pool_[a], &pool_[b]) < 0; });
}

void Tally::Add(std::string_view name, int64_t count) {
  if (count_ == 0 || name < example_) example_ = name;
  count_ += count;
}

void Tally::Add(const Tally& other) {
  if (other.count_ > 0) Add(other.example_, other.count_);
}

std::string Tally::Describe(std::span<const Tally> tallies) {
  std::string text;
  for (const Tally& tally : tallies) {
    if (tally.count_ == 0) continue;
    absl::StrAppend(&text, text.empty() ? "ignored " : "; ", tally.what_, ": ");
    if (tally.count_ > 1) absl::StrAppend(&text, tally.count_, ", such as ");
    text += tally.example_;
  }
  return text;
}

uint64_t HashSample(uint64_t hash, std::string_view container, std::string_view name, int64_t label) {
  constexpr std::string_view kEnd("\0", 1);
  const absl::AlphaNum digits(label);
  for (const std::string_view part : {container, name, digits.Piece()}) {
    hash = StableHash(kEnd, StableHash(part, hash));
  }
  return hash;
}

}  // namespace sluice
