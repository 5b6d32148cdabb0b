// Uncompressed BMP, with the headers of OS/2 and of every version of Windows.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "core/base/status.h"
#include "job/data/image/formats/format.h"

namespace sluice::image {
namespace {

constexpr size_t kFileHeaderBytes = 14;
constexpr size_t kOldHeaderBytes = 12;
constexpr size_t kMasksAt = 54;
constexpr std::array<size_t, 7> kHeaderSizes = {kOldHeaderBytes, 40, 52, 56, 64, 108, 124};

enum Compression : uint32_t { kNone = 0, kRunLength8 = 1, kRunLength4 = 2, kBitFields = 3 };

using Masks = std::array<uint32_t, kChannels>;

struct Layout {
  int64_t width = 0;
  int64_t height = 0;
  bool top_down = false;
  int bits = 0;
  Masks masks{};             // For more than 8 bits.
  std::string_view palette;  // For the others: blue, green, red and maybe a fourth byte.
  size_t palette_step = 4;
  size_t pixels_at = 0;

  int64_t stride() const { return (width * bits + 31) / 32 * 4; }
};

absl::StatusOr<Masks> ReadMasks(std::string_view file, uint32_t compression, int bits) {
  Masks masks{};
  if (compression == kBitFields) {
    if (file.size() < kMasksAt + sizeof(masks)) return CutShort(file);
    for (int c = 0; c < kChannels; ++c) masks[c] = LittleEndian(file, kMasksAt + 4 * c, 4);
  }
  if (masks == Masks{}) return bits == 16 ? Masks{0x7C00, 0x3E0, 0x1F} : Masks{0xFF0000, 0xFF00, 0xFF};
  for (const uint32_t mask : masks) {
    const int end = 32 - std::countl_zero(mask);
    if (end > bits || end - std::countr_zero(mask) != std::popcount(mask)) {
      return Invalid("the file is damaged: the colour mask 0x", absl::Hex(mask), " is not one run within ",
                     bits, " bits");
    }
  }
  return masks;
}

absl::StatusOr<Layout> ReadLayout(std::string_view file) {
  if (file.size() < kFileHeaderBytes + 4) return CutShort(file);
  const size_t header_bytes = LittleEndian(file, kFileHeaderBytes, 4);
  if (std::ranges::count(kHeaderSizes, header_bytes) == 0) {
    return Invalid("the file is damaged: no known header has ", header_bytes, " bytes");
  }
  size_t end = kFileHeaderBytes + header_bytes;  // Of what comes before the pixels.
  if (file.size() < end) return CutShort(file);

  Layout layout;
  uint32_t compression = kNone;
  size_t colours = 0;
  if (header_bytes == kOldHeaderBytes) {
    layout.width = LittleEndian(file, 18, 2);
    layout.height = LittleEndian(file, 20, 2);
    layout.bits = static_cast<int>(LittleEndian(file, 24, 2));
    layout.palette_step = 3;
  } else {
    const int64_t height = static_cast<int32_t>(LittleEndian(file, 22, 4));
    layout.width = static_cast<int32_t>(LittleEndian(file, 18, 4));
    layout.height = std::abs(height);
    layout.top_down = height < 0;
    layout.bits = static_cast<int>(LittleEndian(file, 28, 2));
    compression = LittleEndian(file, 30, 4);
    colours = LittleEndian(file, 46, 4);
  }
  if (compression != kNone && compression != kBitFields) {
    const bool run_length = compression == kRunLength8 || compression == kRunLength4;
    return Invalid("the image is compressed (", run_length ? "RLE" : absl::StrCat("method ", compression),
                   "); only uncompressed BMP is supported");
  }

  layout.pixels_at = LittleEndian(file, 10, 4);
  if (layout.bits == 1 || layout.bits == 4 || layout.bits == 8) {
    const size_t palette_bytes = (colours == 0 ? size_t{1} << layout.bits : colours) * layout.palette_step;
    layout.palette = file.substr(end, palette_bytes);
    // Some writers leave the palette out of the pixels' offset.
    if (layout.pixels_at == end) layout.pixels_at = 0;
    end += palette_bytes;
  } else if (layout.bits == 16 || layout.bits == 24 || layout.bits == 32) {
    ASSIGN_OR_RETURN(layout.masks, ReadMasks(file, compression, layout.bits));
    if (compression == kBitFields) end = std::max(end, kMasksAt + sizeof(Masks));
  } else {
    return Invalid("the image has ", layout.bits, " bits per pixel; 1, 4, 8, 16, 24 and 32 are supported");
  }
  if (layout.pixels_at == 0) layout.pixels_at = end;
  return layout;
}

absl::StatusOr<Header> ReadBmpHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const Layout layout, ReadLayout(file));
  return Header{layout.width, layout.height};
}

// An index beyond the palette is black.
void LookUpRow(const Layout& layout, std::string_view row, int left, int width, uint8_t* to) {
  for (int x = left; x < left + width; ++x) {
    const int bit = x * layout.bits;
    const int index =
        static_cast<uint8_t>(row[bit / 8]) >> (8 - layout.bits - bit % 8) & ((1 << layout.bits) - 1);
    const size_t blue = index * layout.palette_step;
    for (int c = 0; c < kChannels; ++c)
      *to++ = blue + 2 < layout.palette.size() ? layout.palette[blue + 2 - c] : 0;
  }
}

void UnpackRow(const Layout& layout, std::string_view row, int left, int width, uint8_t* to) {
  const int bytes = layout.bits / 8;
  for (int c = 0; c < kChannels; ++c) {
    const int shift = std::countr_zero(layout.masks[c]);
    const uint64_t most = layout.masks[c] >> shift;
    if (most == 255 && shift % 8 == 0) {
      for (int x = 0; x < width; ++x) to[x * kChannels + c] = row[(left + x) * bytes + shift / 8];
    } else {
      for (int x = 0; x < width; ++x) {
        to[x * kChannels + c] = (LittleEndian(row, (left + x) * bytes, bytes) >> shift & most) * 255 / most;
      }
    }
  }
}

absl::StatusOr<Patch> DecodeBmp(const Request& request, PixelBuffer& buffer) {
  ASSIGN_OR_RETURN(const Layout layout, ReadLayout(request.file));
  // The last row may lack its padding.
  const size_t bytes = layout.stride() * (layout.height - 1) + (layout.width * layout.bits + 7) / 8;
  if (request.file.size() < layout.pixels_at + bytes) return CutShort(request.file);
  const Box& box = request.box;
  ASSIGN_OR_RETURN(const View pixels, buffer.Hold({box.width, box.height}));
  for (int y = 0; y < box.height; ++y) {
    const int64_t stored = layout.top_down ? box.top + y : layout.height - 1 - box.top - y;
    const std::string_view row = request.file.substr(layout.pixels_at + stored * layout.stride());
    (layout.bits <= 8 ? LookUpRow : UnpackRow)(layout, row, box.left, box.width, pixels.row(y));
  }
  return Patch{pixels, box.left, box.top};
}

bool IsBmp(std::string_view file) { return file.starts_with("BM"); }

}  // namespace

const Format kBmp = {"BMP", IsBmp, ReadBmpHeader, DecodeBmp};

}  // namespace sluice::image
