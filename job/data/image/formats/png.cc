// PNG, through libpng.
#include <png.h>

#include <cstring>

#include "core/base/status.h"
#include "job/data/image/formats/error_trap.h"
#include "job/data/image/formats/format.h"
#include "job/data/image/mask.h"

namespace sluice::image {
namespace {

constexpr std::string_view kSignature = "\x89PNG\r\n\x1A\n";
constexpr size_t kChunkFrame = 12;  // The length, the type and the checksum.
constexpr size_t kHeaderBytes = 13;

// The data of the first chunk of a type, or null data if the image or the file ends before that is whole.
std::string_view FindChunk(std::string_view file, std::string_view type) {
  file.remove_prefix(kSignature.size());
  while (file.size() >= kChunkFrame) {
    const size_t length = BigEndian(file, 0, 4);
    if (length > file.size() - kChunkFrame) break;
    if (file.substr(4, 4) == type) return file.substr(8, length);
    if (file.substr(4, 4) == "IEND") break;
    file.remove_prefix(kChunkFrame + length);
  }
  return {};
}

absl::StatusOr<Header> ReadPngHeader(std::string_view file) {
  if (file.size() < kSignature.size() + kChunkFrame + kHeaderBytes) return CutShort(file);
  const std::string_view header = FindChunk(file, "IHDR");
  if (header.size() != kHeaderBytes) return Invalid("the file is damaged: it has no valid IHDR chunk");
  return Header{BigEndian(header, 0, 4), BigEndian(header, 4, 4), FindChunk(file, "eXIf")};
}

struct Reader {
  explicit Reader(std::string_view file) : unread(file) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }

  std::string_view unread;
  bool ran_out = false;
  png_structp png = nullptr;
  png_infop info = nullptr;
  ErrorTrap trap;
};

void ReadBytes(png_structp png, png_bytep to, size_t count) {
  Reader& reader = *static_cast<Reader*>(png_get_io_ptr(png));
  reader.ran_out = count > reader.unread.size();
  if (reader.ran_out) png_error(png, "cut short");
  std::memcpy(to, reader.unread.data(), count);
  reader.unread.remove_prefix(count);
}

void ReadUpToPixels(Reader& reader) {
  const auto fail = [](png_structp png, png_const_charp message) {
    static_cast<ErrorTrap*>(png_get_error_ptr(png))->Escape(message);
  };
  reader.png =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &reader.trap, fail, [](png_structp, png_const_charp) {});
  png_structp png = reader.png;
  reader.info = png_create_info_struct(png);
  if (reader.info == nullptr) reader.trap.Escape("libpng could not start");
  png_set_read_fn(png, &reader, ReadBytes);
  // Text and colour profiles change no pixel, and could inflate to any size.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_read_info(png, reader.info);
  // As in Pillow, the pixels' chunks are not checked: their compressed stream has a checksum of its own.
  png_set_crc_action(png, PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);
}

// Asks for the pixels as 8-bit RGB. Returns the number of passes over the rows.
int Start(Reader& reader) {
  ReadUpToPixels(reader);
  png_structp png = reader.png;
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, reader.info);
  return passes;
}

absl::StatusOr<Patch> DecodePng(const Request& request, PixelBuffer& buffer) {
  const Box& box = request.box;
  const int bottom = box.top + box.height;
  // Without its last chunk a file may still hold every row, which only reading them all can tell.
  const bool ends_well = FindChunk(request.file, "IEND").data() != nullptr;
  ASSIGN_OR_RETURN(const View pixels, buffer.Hold({request.size.width, box.height}));
  Reader reader(request.file);
  const absl::Status status = reader.trap.Run([&] {
    const int passes = Start(reader);
    if (png_get_rowbytes(reader.png, reader.info) != static_cast<size_t>(request.size.width) * kChannels) {
      reader.trap.Escape("it states two sizes");
    }
    for (int pass = 1; pass <= passes; ++pass) {
      const int rows = pass == passes && ends_well ? bottom : request.size.height;
      for (int y = 0; y < rows; ++y) {
        png_read_row(reader.png, y >= box.top && y < bottom ? pixels.row(y - box.top) : nullptr, nullptr);
      }
    }
  });
  if (reader.ran_out) return CutShort(request.file);
  RETURN_IF_ERROR(status);
  return Patch{pixels, 0, box.top};
}

bool IsPng(std::string_view file) { return file.starts_with(kSignature); }

}  // namespace

absl::StatusOr<std::vector<uint16_t>> DecodeMask(std::string_view file, Size image) {
  if (!IsPng(file)) return Invalid("a mask must be a PNG, since other formats may blur its labels");
  ASSIGN_OR_RETURN(const Header header, ReadPngHeader(file));
  if (header.width != image.width || header.height != image.height)
    return Invalid("it is ", header.width, "x", header.height, ", but its image is ", image.width, "x",
                   image.height);
  std::vector<uint16_t> labels(image.pixels());
  Reader reader(file);
  bool coloured = false;
  bool wide = false;
  const absl::Status status = reader.trap.Run([&] {
    ReadUpToPixels(reader);
    const int type = png_get_color_type(reader.png, reader.info);
    coloured = type == PNG_COLOR_TYPE_RGB || type == PNG_COLOR_TYPE_RGB_ALPHA;
    if (coloured) return;
    wide = png_get_bit_depth(reader.png, reader.info) == 16;
    png_set_packing(reader.png);
    png_set_swap(reader.png);
    if (type == PNG_COLOR_TYPE_GRAY_ALPHA) png_set_strip_alpha(reader.png);
    const int passes = png_set_interlace_handling(reader.png);
    png_read_update_info(reader.png, reader.info);
    if (png_get_rowbytes(reader.png, reader.info) != static_cast<size_t>(image.width) * (wide ? 2 : 1))
      reader.trap.Escape("it states two sizes");
    for (int64_t y = 0; y < int64_t{passes} * image.height; ++y)
      png_read_row(reader.png, reinterpret_cast<png_bytep>(&labels[y % image.height * image.width]), nullptr);
  });
  if (reader.ran_out) return CutShort(file);
  RETURN_IF_ERROR(status);
  if (coloured)
    return Invalid(
        "it is in RGB, but a mask must have grey levels or a palette, whose numbers are the labels");
  // Each row's bytes lie in its first half.
  for (int64_t y = 0; !wide && y < image.height; ++y) {
    uint16_t* row = &labels[y * image.width];
    for (int x = image.width; x-- > 0;) row[x] = reinterpret_cast<const uint8_t*>(row)[x];
  }
  return labels;
}

const Format kPng = {"PNG", IsPng, ReadPngHeader, DecodePng};

}  // namespace sluice::image
