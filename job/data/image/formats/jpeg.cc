// JPEG, through libjpeg-turbo.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>

#include "core/base/status.h"
#include "job/data/image/formats/error_trap.h"
#include "job/data/image/formats/format.h"
#include "jpeglib.h"

namespace sluice::image {
namespace {

using std::string_view_literals::operator""sv;

// A scan of a few bytes can make the library visit every block. Encoders write about ten.
constexpr int kMostScans = 100;

enum Marker : uint8_t {
  kTemporary = 0x01,
  kFirstFrame = 0xC0,
  kHuffmanTables = 0xC4,
  kArithmeticTables = 0xCC,
  kLastFrame = 0xCF,
  kFirstRestart = 0xD0,
  kLastRestart = 0xD7,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kRestartInterval = 0xDD,
  kExif = 0xE1,
  kFill = 0xFF,
};

bool IsFrame(uint8_t marker) {
  return marker >= kFirstFrame && marker <= kLastFrame && marker != kHuffmanTables &&
         marker != kArithmeticTables;
}

// Returns the next marker that has a meaning outside a scan, and moves `at` past it; 0 at the end of the
// file.
uint8_t NextMarker(std::string_view file, size_t& at) {
  while ((at = file.find('\xFF', at)) != std::string_view::npos) {
    if (++at == file.size()) break;
    const auto marker = static_cast<uint8_t>(file[at]);
    if (marker > kTemporary && marker != kFill && (marker < kFirstRestart || marker > kLastRestart)) {
      ++at;
      return marker;
    }
  }
  return 0;
}

absl::Status ReadFrame(uint8_t marker, std::string_view segment, Header& header) {
  if (segment.size() < 6)
    return Invalid("the file is damaged: its frame header has ", segment.size(), " bytes");
  if (const uint32_t bits = BigEndian(segment, 0, 1); bits != 8) {
    return Invalid("the image has ", bits, " bits per sample; only 8 are supported");
  }
  if (const bool lossless = (marker & 3) == 3; lossless || (marker & 4) != 0) {
    return Invalid("the image is ", lossless ? "lossless" : "hierarchical",
                   "; baseline and progressive JPEG are supported");
  }
  if (const uint32_t channels = BigEndian(segment, 5, 1); channels != 1 && channels != 3 && channels != 4) {
    return Invalid("the image has ", channels, " channels; 1, 3 and 4 are supported");
  }
  header.height = BigEndian(segment, 1, 2);
  header.width = BigEndian(segment, 3, 2);
  return absl::OkStatus();
}

// Walks to the end of the image, which a crop never reaches. Segments are stepped over whole, since a
// thumbnail in one has markers of its own.
absl::StatusOr<Header> ReadJpegHeader(std::string_view file) {
  Header header;
  int frames = 0;
  int scans = 0;
  bool restarts = false;
  size_t at = 2;
  for (uint8_t marker = NextMarker(file, at); marker != kEndOfImage; marker = NextMarker(file, at)) {
    if (marker == 0 || file.size() - at < 2) return CutShort(file);
    if (marker < kFirstFrame && restarts) continue;  // The library recovers at the next restart.
    if (marker < kFirstFrame || marker == kStartOfImage || (IsFrame(marker) && ++frames > 1)) {
      return Invalid("the file is damaged: marker 0x", absl::Hex(marker, absl::kZeroPad2), " at byte ",
                     at - 2, " is out of place");
    }
    const size_t length = std::max(BigEndian(file, at, 2), 2U);
    if (length > file.size() - at) return CutShort(file);
    const std::string_view segment = file.substr(at + 2, length - 2);
    at += length;
    if (IsFrame(marker)) RETURN_IF_ERROR(ReadFrame(marker, segment, header));
    if (marker == kExif && header.exif.empty() && segment.starts_with("Exif\0\0"sv)) header.exif = segment;
    if (marker == kRestartInterval) restarts = segment != "\0\0"sv;
    if (marker == kStartOfScan) ++scans;
  }
  if (frames == 0 || scans == 0) return Invalid("the file is damaged: it ends without an image");
  if (scans > kMostScans) return Invalid("the image has ", scans, " scans; the limit is ", kMostScans);
  return header;
}

// For one image: the library would lend its tables to a later image that lacks them, such as a video frame.
struct Decompressor {
  Decompressor() {
    info.err = jpeg_std_error(&errors);
    info.client_data = &trap;
    errors.emit_message = [](j_common_ptr, int) {};
    errors.error_exit = [](j_common_ptr common) {
      char message[JMSG_LENGTH_MAX];
      common->err->format_message(common, message);
      static_cast<ErrorTrap*>(common->client_data)->Escape(message);
    };
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(&info); }

  jpeg_decompress_struct info{};
  jpeg_error_mgr errors{};
  ErrorTrap trap;
};

// Returns the columns that the library will give. It treats their ends as the image's, so they reach as far
// beyond the box as a pixel depends on its neighbours.
Box CropColumns(jpeg_decompress_struct& info, Box box) {
  int margin = 2;  // One sample of halved colour.
  // Where scans are missing, a block is smoothed with two others on each side.
  if (info.progressive_mode)
    margin += 2 * DCTSIZE * info.max_h_samp_factor / static_cast<int>(info.scale_denom);
  box =
      Widened(box, {margin, 0}, {static_cast<int>(info.output_width), static_cast<int>(info.output_height)});
  JDIMENSION left = box.left;
  JDIMENSION width = box.width;
  jpeg_crop_scanline(&info, &left, &width);
  return {static_cast<int>(left), box.top, static_cast<int>(width), box.height};
}

void ReadRows(jpeg_decompress_struct& info, const View& pixels) {
  std::array<JSAMPROW, MAX_SAMP_FACTOR> rows;  // The most that one call gives.
  for (int y = 0; y < pixels.size.height;) {
    const int count = std::min<int>(rows.size(), pixels.size.height - y);
    for (int i = 0; i < count; ++i) rows[i] = pixels.row(y + i);
    y += static_cast<int>(jpeg_read_scanlines(&info, rows.data(), count));
  }
}

// In place. Like Pillow, takes all inks to be stored inverted, as Adobe's programs store them.
void InksToRgb(const View& pixels) {
  for (int y = 0; y < pixels.size.height; ++y) {
    uint8_t* row = pixels.row(y);
    for (int x = 0; x < pixels.size.width; ++x) {
      const int light = row[4 * x + 3];
      for (int c = 0; c < kChannels; ++c) row[kChannels * x + c] = (row[4 * x + c] * light + 127) / 255;
    }
  }
}

absl::StatusOr<Patch> DecodeJpeg(const Request& request, PixelBuffer& buffer) {
  const int reduction = static_cast<int>(std::bit_floor<unsigned>(std::min(request.max_reduction, DCTSIZE)));
  Box box = Reduced(request.box, reduction);
  Decompressor jpeg;
  jpeg_decompress_struct& info = jpeg.info;
  RETURN_IF_ERROR(jpeg.trap.Run([&] {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(request.file.data()), request.file.size());
    jpeg_read_header(&info, TRUE);
    if (Size{static_cast<int>(info.image_width), static_cast<int>(info.image_height)} != request.size) {
      jpeg.trap.Escape("it states two sizes");
    }
    info.out_color_space = info.num_components == 4 ? JCS_CMYK : JCS_RGB;
    info.scale_denom = reduction;
    jpeg_start_decompress(&info);
    box = CropColumns(info, box);
    jpeg_skip_scanlines(&info, box.top);
  }));
  ASSIGN_OR_RETURN(const View pixels, buffer.Hold({box.width, box.height}, info.output_components));
  RETURN_IF_ERROR(jpeg.trap.Run([&] { ReadRows(info, pixels); }));
  if (info.out_color_space == JCS_CMYK) InksToRgb(pixels);
  return Patch{pixels, box.left, box.top, reduction};
}

bool IsJpeg(std::string_view file) { return file.starts_with("\xFF\xD8\xFF"); }

}  // namespace

const Format kJpeg = {"JPEG", IsJpeg, ReadJpegHeader, DecodeJpeg};

}  // namespace sluice::image
