#include "job/data/image/formats/orientation.h"

#include <cstring>
#include <utility>

#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/data/image/formats/format.h"

namespace sluice::image {
namespace {

using std::string_view_literals::operator""sv;

constexpr uint32_t kOrientationTag = 0x112;
constexpr uint32_t kShortType = 3;
constexpr uint32_t kLongType = 4;
constexpr size_t kEntryBytes = 12;

// The value in the first directory of a TIFF structure, or 0.
uint32_t FindOrientation(std::string_view tiff) {
  if (tiff.size() < 8 || !(tiff.starts_with("II") || tiff.starts_with("MM"))) return 0;
  const auto number = tiff[0] == 'I' ? LittleEndian : BigEndian;
  size_t at = number(tiff, 4, 4);
  if (at + 2 > tiff.size()) return 0;
  uint32_t entries = number(tiff, at, 2);
  for (at += 2; entries > 0 && at + kEntryBytes <= tiff.size(); --entries, at += kEntryBytes) {
    if (number(tiff, at, 2) != kOrientationTag) continue;
    const uint32_t type = number(tiff, at + 2, 2);
    if (type == kShortType || type == kLongType) return number(tiff, at + 8, type == kShortType ? 2 : 4);
  }
  return 0;
}

}  // namespace

Orientation Orientation::FromExif(std::string_view exif) {
  const uint32_t value = FindOrientation(absl::StripPrefix(exif, "Exif\0\0"sv));
  return {.mirror_x = value == 2 || value == 3 || value == 7 || value == 8,
          .mirror_y = value == 3 || value == 4 || value == 6 || value == 7,
          .transpose = value >= 5 && value <= 8};
}

Size Orientation::Upright(Size stored) const {
  return transpose ? Size{stored.height, stored.width} : stored;
}

absl::StatusOr<Decoded> Orientation::Upright(const Decoded& stored, PixelBuffer& buffer) const {
  if (!mirror_x && !mirror_y && !transpose) return stored;
  Decoded upright = stored;
  const View& from = stored.pixels;
  const uint8_t* corner = from.data;
  int64_t across = kChannels;
  int64_t down = from.stride;
  if (mirror_x) {
    upright.left = from.size.width - stored.left - stored.width;
    corner += (from.size.width - 1) * across;
    across = -across;
  }
  if (mirror_y) {
    upright.top = from.size.height - stored.top - stored.height;
    corner += (from.size.height - 1) * down;
    down = -down;
  }
  if (transpose) {
    std::swap(upright.left, upright.top);
    std::swap(upright.width, upright.height);
    std::swap(across, down);
  }
  ASSIGN_OR_RETURN(const View to, buffer.Hold(Upright(from.size)));
  for (int y = 0; y < to.size.height; ++y) {
    for (int x = 0; x < to.size.width; ++x) {
      std::memcpy(to.row(y) + x * kChannels, corner + (y * down + x * across), kChannels);
    }
  }
  upright.pixels = to;
  return upright;
}

Box Orientation::Stored(Box box, Size stored) const {
  if (transpose) box = {box.top, box.left, box.height, box.width};
  if (mirror_x) box.left = stored.width - box.left - box.width;
  if (mirror_y) box.top = stored.height - box.top - box.height;
  return box;
}

}  // namespace sluice::image
