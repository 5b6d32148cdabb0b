#include "job/data/image/formats/format.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"

namespace sluice::image {
namespace {

using std::string_view_literals::operator""sv;

struct Signature {
  size_t at;
  std::string_view bytes;
  std::string_view kind;
};

// What tends to turn up among photos.
constexpr Signature kOthers[] = {
    {0, "II*\0"sv, "a TIFF image"},
    {0, "MM\0*"sv, "a TIFF image"},
    {4, "ftypavi", "an AVIF image"},
    {4, "ftyphei", "a HEIC image"},
    {4, "ftypmif1", "a HEIC image"},
    {4, "ftyp", "a video"},
    {4, "jP  ", "a JPEG 2000 image"},
    {4, "JXL ", "a JPEG XL image"},
    {0, "\xFF\x0A", "a JPEG XL image"},
    {0, "8BPS", "a Photoshop image"},
    {0, "%PDF", "a PDF document"},
    {0, "PK\x03\x04", "a ZIP archive"},
    {0, "\x1F\x8B", "compressed with gzip"},
    {0, "version https://git-lfs", "a Git LFS pointer, whose image was not fetched"},
};

std::string Describe(std::string_view file) {
  if (file.empty()) return "is empty";
  for (const Signature& other : kOthers) {
    if (file.size() > other.at && file.substr(other.at).starts_with(other.bytes)) {
      return absl::StrCat("seems to be ", other.kind);
    }
  }
  const std::string_view start = absl::StripPrefix(file.substr(0, 512), "\xEF\xBB\xBF");
  if (absl::StripLeadingAsciiWhitespace(start).starts_with('<')) {
    if (absl::StrContainsIgnoreCase(start, "html")) return "seems to be an HTML page";
    return absl::StrContains(start, "<svg") ? "seems to be an SVG drawing" : "seems to be XML or HTML";
  }
  return absl::StrCat("starts with \"", absl::CHexEscape(file.substr(0, 12)), "\", as no known image does");
}

}  // namespace

absl::StatusOr<const Format*> Recognise(std::string_view file) {
  for (const Format* format : {&kJpeg, &kPng, &kWebp, &kBmp, &kGif}) {
    if (format->matches(file)) return format;
  }
  return Invalid("the file ", Describe(file), "; JPEG, PNG, WebP, GIF and uncompressed BMP are supported");
}

absl::Status CutShort(std::string_view file) {
  return Invalid("the file is cut short: it ends after ", file.size(), " bytes, before the image does");
}

Box Reduced(Box box, int reduction) {
  const int left = box.left / reduction;
  const int top = box.top / reduction;
  return {left, top, (box.left + box.width - 1) / reduction + 1 - left,
          (box.top + box.height - 1) / reduction + 1 - top};
}

Box Widened(Box box, Size margin, Size image) {
  const int left = std::max(box.left - margin.width, 0);
  const int top = std::max(box.top - margin.height, 0);
  return {left, top, std::min(box.left + box.width + margin.width, image.width) - left,
          std::min(box.top + box.height + margin.height, image.height) - top};
}

uint32_t BigEndian(std::string_view bytes, size_t at, int count) {
  uint32_t value = 0;
  for (int i = 0; i < count; ++i) value = value << 8 | static_cast<uint8_t>(bytes[at + i]);
  return value;
}

uint32_t LittleEndian(std::string_view bytes, size_t at, int count) {
  uint32_t value = 0;
  for (int i = count - 1; i >= 0; --i) value = value << 8 | static_cast<uint8_t>(bytes[at + i]);
  return value;
}

}  // namespace sluice::image
