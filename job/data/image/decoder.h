// JPEG, PNG, WebP, GIF and uncompressed BMP, recognised by content and converted to RGB as Pillow does.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/data/image/image.h"

namespace sluice::image {

struct DecodeOptions {
  bool exif_orientation = false;  // Turns the image upright. Sizes and boxes then refer to the turned image.
  int64_t max_pixels = 100'000'000;
};

// The part of an image that was asked for, and maybe more round it.
struct Decoded {
  // Vector code may read so far before the first row and beyond the last.
  static constexpr int kSlack = 64;

  View pixels;
  // Where the box lies in `pixels`. Only a reduced image has fractions.
  double left = 0;
  double top = 0;
  double width = 0;
  double height = 0;
};

// For one thread. It keeps its memory from one image to the next. Every error is Invalid, and lacks the
// file's name.
class Decoder {
 public:
  explicit Decoder(DecodeOptions options);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder();

  // Reads the header. `file` must stay until Decode has returned.
  absl::StatusOr<Size> Open(std::string_view file);
  // Decodes as little as it can of the image that was opened last, at a scale that may be as small as
  // 1 / `max_reduction`. A file that is cut short is refused whatever the box. The pixels stay until the
  // next Open.
  absl::StatusOr<Decoded> Decode(Box box, int max_reduction = 1);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::image
