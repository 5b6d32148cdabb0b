#include "job/data/image/decoder.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/data/image/formats/format.h"
#include "job/data/image/formats/orientation.h"
#include "job/data/image/formats/pixel_buffer.h"

namespace sluice::image {
namespace {

// libpng's limit. It keeps offsets within a row far from overflow.
constexpr int64_t kLongestSide = 1'000'000;

absl::Status CheckSize(const Header& header, int64_t max_pixels) {
  const auto refuse = [&](const auto&... rule) {
    return Invalid("the image is ", header.width, "x", header.height, rule...);
  };
  if (std::min(header.width, header.height) < 1 || std::max(header.width, header.height) > kLongestSide) {
    return refuse("; each side must be from 1 to ", kLongestSide, " pixels");
  }
  if (const int64_t pixels = header.width * header.height; pixels > max_pixels) {
    return refuse(", which is ", pixels, " pixels; the limit is ", max_pixels, " (data.image.max_pixels)");
  }
  return absl::OkStatus();
}

// Keeps just the pixels that the box touches, since a patch's margins may be wrong.
Decoded Locate(Box box, const Patch& patch) {
  const Box touched = Reduced(box, patch.reduction);
  uint8_t* corner = patch.pixels.row(touched.top - patch.top) + (touched.left - patch.left) * kChannels;
  const double scale = 1.0 / patch.reduction;
  return {.pixels = {corner, {touched.width, touched.height}, patch.pixels.stride},
          .left = box.left * scale - touched.left,
          .top = box.top * scale - touched.top,
          .width = box.width * scale,
          .height = box.height * scale};
}

}  // namespace

class Decoder::Impl {
 public:
  explicit Impl(DecodeOptions options) : options_(options) {}

  absl::StatusOr<Size> Open(std::string_view file) {
    format_ = nullptr;
    stored_.Trim();
    upright_.Trim();
    ASSIGN_OR_RETURN(const Format* format, Recognise(file));
    const absl::StatusOr<Header> header = format->read_header(file);
    RETURN_IF_ERROR(
        Annotate(format->name, header.ok() ? CheckSize(*header, options_.max_pixels) : header.status()));
    format_ = format;
    file_ = file;
    size_ = {static_cast<int>(header->width), static_cast<int>(header->height)};
    orientation_ = options_.exif_orientation ? Orientation::FromExif(header->exif) : Orientation();
    return orientation_.Upright(size_);
  }

  absl::StatusOr<Decoded> Decode(Box box, int max_reduction) {
    if (format_ == nullptr) return Invalid("no image is open");
    if (const Size size = orientation_.Upright(size_); box.left < 0 || box.top < 0 || box.width < 1 ||
                                                       box.height < 1 || box.width > size.width - box.left ||
                                                       box.height > size.height - box.top) {
      return Invalid("a box of ", box.width, "x", box.height, " at (", box.left, ",", box.top,
                     ") is empty or not inside the image of ", size.width, "x", size.height);
    }
    box = orientation_.Stored(box, size_);
    const absl::StatusOr<Patch> patch =
        format_->decode({file_, size_, box, std::max(max_reduction, 1)}, stored_);
    RETURN_IF_ERROR(Annotate(format_->name, patch.status()));
    return orientation_.Upright(Locate(box, *patch), upright_);
  }

 private:
  DecodeOptions options_;
  PixelBuffer stored_;
  PixelBuffer upright_;

  // The open image.
  const Format* format_ = nullptr;
  std::string_view file_;
  Size size_;  // As stored.
  Orientation orientation_;
};

Decoder::Decoder(DecodeOptions options) : impl_(std::make_unique<Impl>(options)) {}
Decoder::~Decoder() = default;

absl::StatusOr<Size> Decoder::Open(std::string_view file) { return impl_->Open(file); }

absl::StatusOr<Decoded> Decoder::Decode(Box box, int max_reduction) {
  return impl_->Decode(box, max_reduction);
}

}  // namespace sluice::image
