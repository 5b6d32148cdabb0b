// PNG, through libpng.
#include <png.h>

#include <cstring>

#include "core/base/status.h"
#include "job/data/image/formats/error_trap.h"
#include "job/data/image/formats/format.h"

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

// Reads up to the pixels, and asks for them as 8-bit RGB. Returns the number of passes over the rows.
int Start(Reader& reader) {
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

const Format kPng = {"PNG", IsPng, ReadPngHeader, DecodePng};

}  // namespace sluice::image
