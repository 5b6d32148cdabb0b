// What the decoder asks of each file format. No format keeps anything from one image to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/data/image/formats/pixel_buffer.h"
#include "job/data/image/image.h"

namespace sluice::image {

// What a file claims. The decoder checks the size before it asks for pixels.
struct Header {
  int64_t width = 0;
  int64_t height = 0;
  std::string_view exif;  // Part of the file, or empty.
};

struct Request {
  std::string_view file;
  Size size;  // The header's.
  Box box;    // Not empty, and inside the image as it is stored.
  int max_reduction = 1;
};

// Pixels that cover the box. Those outside it may be wrong.
struct Patch {
  View pixels;
  // Where they begin in the reduced image.
  int left = 0;
  int top = 0;
  int reduction = 1;
};

// Errors leave out the format's name.
struct Format {
  std::string_view name;
  bool (*matches)(std::string_view file);
  absl::StatusOr<Header> (*read_header)(std::string_view file);
  absl::StatusOr<Patch> (*decode)(const Request& request, PixelBuffer& buffer);
};

extern const Format kJpeg;
extern const Format kPng;
extern const Format kWebp;
extern const Format kBmp;
extern const Format kGif;

// The format of a file, or an error that says what the file seems to be.
absl::StatusOr<const Format*> Recognise(std::string_view file);

absl::Status CutShort(std::string_view file);

// Every pixel of the image at 1 / `reduction` that `box` touches.
Box Reduced(Box box, int reduction);

// `box` with a margin on each side, as far as the image goes.
Box Widened(Box box, Size margin, Size image);

// Unsigned numbers of up to four bytes, which must be there.
uint32_t BigEndian(std::string_view bytes, size_t at, int count);
uint32_t LittleEndian(std::string_view bytes, size_t at, int count);

}  // namespace sluice::image
