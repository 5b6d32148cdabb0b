#include "job/data/image/formats/format.h"

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "core/base/status.h"

namespace sluice::image {

absl::StatusOr<const Format*> Recognise(std::string_view file) {
  for (const Format* format : {&kJpeg, &kPng, &kWebp, &kBmp, &kGif}) {
    if (format->matches(file)) return format;
  }
  const std::string what =
      file.empty() ? "is empty" : absl::StrCat("starts with \"", absl::CHexEscape(file.substr(0, 24)), "\"");
  return Invalid("the file ", what, "; JPEG, PNG, WebP, GIF and uncompressed BMP are supported");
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
