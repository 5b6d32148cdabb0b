// WebP, through libwebp. An animation gives its first frame.
#include <algorithm>
#include <cstring>
#include <memory>

#include "core/base/status.h"
#include "job/data/image/formats/format.h"
#include "webp/decode.h"
#include "webp/demux.h"

namespace sluice::image {
namespace {

using Container = std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)>;

absl::StatusOr<Container> OpenContainer(std::string_view file) {
  if (file.size() - 8 < LittleEndian(file, 4, 4)) return CutShort(file);
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  Container container(WebPDemux(&data), WebPDemuxDelete);
  if (!container) return Invalid("the file is damaged: its chunks do not make an image");
  return container;
}

absl::StatusOr<Header> ReadWebpHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const Container container, OpenContainer(file));
  Header header{WebPDemuxGetI(container.get(), WEBP_FF_CANVAS_WIDTH),
                WebPDemuxGetI(container.get(), WEBP_FF_CANVAS_HEIGHT)};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(container.get(), "EXIF", 1, &exif)) {
    header.exif = {reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size};
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

// Writes `part` of a frame, whose corner must be even, to rows that begin at `to`.
absl::Status DecodeFrame(const WebPData& frame, Box part, uint8_t* to, int64_t stride) {
  WebPDecoderConfig config;
  if (!WebPInitDecoderConfig(&config)) return Invalid("libwebp could not start");
  config.options.use_cropping = 1;
  config.options.crop_left = part.left;
  config.options.crop_top = part.top;
  config.options.crop_width = part.width;
  config.options.crop_height = part.height;
  config.output.colorspace = MODE_RGB;
  config.output.is_external_memory = 1;
  config.output.u.RGBA = {to, static_cast<int>(stride),
                          static_cast<size_t>(stride * (part.height - 1) + part.width * kChannels)};
  const VP8StatusCode code = WebPDecode(frame.bytes, frame.size, &config);
  if (code == VP8_STATUS_OUT_OF_MEMORY) return Invalid("there is no memory to decode the image");
  if (code != VP8_STATUS_OK)
    return Invalid("the file is damaged: libwebp gives status ", static_cast<int>(code));
  return absl::OkStatus();
}

absl::StatusOr<Patch> DecodeWebp(const Request& request, PixelBuffer& buffer) {
  ASSIGN_OR_RETURN(const Container container, OpenContainer(request.file));
  WebPIterator frame;
  if (!WebPDemuxGetFrame(container.get(), 1, &frame)) return Invalid("the file is damaged: it has no frame");
  const std::unique_ptr<WebPIterator, decltype(&WebPDemuxReleaseIterator)> release(&frame,
                                                                                   WebPDemuxReleaseIterator);

  // Colour is stored for every second row and column, and interpolated. Frames begin at even places too.
  Box box = Widened(request.box, {2, 2}, request.size);
  box = {box.left & ~1, box.top & ~1, box.width + (box.left & 1), box.height + (box.top & 1)};
  ASSIGN_OR_RETURN(const View pixels, buffer.Hold({box.width, box.height}));

  const int left = std::max(box.left, frame.x_offset);
  const int top = std::max(box.top, frame.y_offset);
  const Box part{left - frame.x_offset, top - frame.y_offset,
                 std::min(box.left + box.width, frame.x_offset + frame.width) - left,
                 std::min(box.top + box.height, frame.y_offset + frame.height) - top};
  // A frame may be smaller than the canvas, which is black.
  if (Size{part.width, part.height} != pixels.size) std::memset(pixels.data, 0, pixels.stride * box.height);
  if (part.width > 0 && part.height > 0) {
    uint8_t* to = pixels.row(top - box.top) + (left - box.left) * kChannels;
    RETURN_IF_ERROR(DecodeFrame(frame.fragment, part, to, pixels.stride));
  }
  return Patch{pixels, box.left, box.top};
}

bool IsWebp(std::string_view file) {
  return file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP";
}

}  // namespace

const Format kWebp = {"WebP", IsWebp, ReadWebpHeader, DecodeWebp};

}  // namespace sluice::image
