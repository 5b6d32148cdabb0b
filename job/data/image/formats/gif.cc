// GIF, through giflib. An animation gives its first frame.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/base/status.h"
#include "gif_lib.h"
#include "job/data/image/formats/format.h"

namespace sluice::image {
namespace {

class GifReader {
 public:
  explicit GifReader(std::string_view file) : file_(file), rest_(file) {}
  GifReader(const GifReader&) = delete;
  GifReader& operator=(const GifReader&) = delete;
  ~GifReader() { DGifCloseFile(gif_, nullptr); }

  // Reads up to the pixels of the first frame.
  absl::Status Open() {
    int error = 0;
    gif_ = DGifOpen(this, Read, &error);
    if (gif_ == nullptr) return Refusal(error);
    for (GifRecordType record = UNDEFINED_RECORD_TYPE; record != IMAGE_DESC_RECORD_TYPE;) {
      // Like Pillow, this skips stray bytes between records.
      if (DGifGetRecordType(gif_, &record) != GIF_OK && ran_out_) return CutShort(file_);
      if (record == TERMINATE_RECORD_TYPE) return Invalid("the file is damaged: it has no frame");
      if (record == EXTENSION_RECORD_TYPE) RETURN_IF_ERROR(ReadExtension());
    }
    RETURN_IF_ERROR(Check(DGifGetImageDesc(gif_)));
    if (gif_->Image.Width < 1 || gif_->Image.Height < 1)
      return Invalid("the file is damaged: its frame is empty");
    return absl::OkStatus();
  }

  // As in Pillow, the canvas grows to hold the frame.
  Header header() const {
    const GifImageDesc& frame = gif_->Image;
    return {std::max(gif_->SWidth, frame.Left + frame.Width),
            std::max(gif_->SHeight, frame.Top + frame.Height)};
  }

  absl::Status Draw(const View& canvas) {
    const GifImageDesc& frame = gif_->Image;
    const Palette palette = PaletteOfFrame();
    std::vector<GifPixelType> line(canvas.size.width, background_);
    const auto draw = [&](int y) {
      for (int x = 0; x < canvas.size.width; ++x)
        std::memcpy(canvas.row(y) + x * kChannels, &palette[line[x]], kChannels);
    };
    for (int y = 0; y < canvas.size.height; ++y) {
      if (y < frame.Top || y >= frame.Top + frame.Height) draw(y);
    }
    using Passes = std::vector<std::pair<int, int>>;
    for (const auto& [first, step] :
         frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
      for (int y = first; y < frame.Height; y += step) {
        RETURN_IF_ERROR(Check(DGifGetLine(gif_, &line[frame.Left], frame.Width)));
        draw(frame.Top + y);
      }
    }
    return absl::OkStatus();
  }

 private:
  using Palette = std::array<GifColorType, 256>;

  static int Read(GifFileType* gif, GifByteType* to, int count) {
    GifReader& self = *static_cast<GifReader*>(gif->UserData);
    const size_t copied = self.rest_.copy(reinterpret_cast<char*>(to), count);
    self.rest_.remove_prefix(copied);
    self.ran_out_ |= std::cmp_less(copied, count);
    return static_cast<int>(copied);
  }

  absl::Status Refusal(int error) const {
    if (ran_out_) return CutShort(file_);
    return Invalid("the file is damaged: giflib gives error ", error);
  }
  absl::Status Check(int result) const { return result == GIF_OK ? absl::OkStatus() : Refusal(gif_->Error); }

  absl::Status ReadExtension() {
    int code = 0;
    GifByteType* block = nullptr;  // Its length comes first.
    RETURN_IF_ERROR(Check(DGifGetExtension(gif_, &code, &block)));
    if (GraphicsControlBlock control; code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
                                      DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK) {
      background_ = static_cast<GifPixelType>(std::max(control.TransparentColor, 0));
    }
    while (block != nullptr) RETURN_IF_ERROR(Check(DGifGetExtensionNext(gif_, &block)));
    return absl::OkStatus();
  }

  // As in Pillow: black beyond the colours that are given, but grey levels if those are none or the first
  // greys.
  Palette PaletteOfFrame() const {
    const ColorMapObject* map = gif_->Image.ColorMap != nullptr ? gif_->Image.ColorMap : gif_->SColorMap;
    Palette given{};
    Palette greys{};
    for (int i = 0; i < std::ssize(greys); ++i) std::memset(&greys[i], i, sizeof greys[i]);
    if (map == nullptr || std::memcmp(map->Colors, greys.data(), map->ColorCount * sizeof greys[0]) == 0)
      return greys;
    std::copy_n(map->Colors, map->ColorCount, given.begin());
    return given;
  }

  std::string_view file_;
  std::string_view rest_;
  bool ran_out_ = false;
  GifFileType* gif_ = nullptr;
  GifPixelType background_ = 0;  // What Pillow puts round a frame: the transparent colour, or else the first.
};

absl::StatusOr<Header> ReadGifHeader(std::string_view file) {
  GifReader reader(file);
  RETURN_IF_ERROR(reader.Open());
  return reader.header();
}

absl::StatusOr<Patch> DecodeGif(const Request& request, PixelBuffer& buffer) {
  GifReader reader(request.file);
  RETURN_IF_ERROR(reader.Open());
  ASSIGN_OR_RETURN(const View pixels, buffer.Hold(request.size));
  RETURN_IF_ERROR(reader.Draw(pixels));
  return Patch{pixels};
}

bool IsGif(std::string_view file) { return file.starts_with("GIF87a") || file.starts_with("GIF89a"); }

}  // namespace

const Format kGif = {"GIF", IsGif, ReadGifHeader, DecodeGif};

}  // namespace sluice::image
