// EXIF's eight ways of storing an image.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "job/data/image/decoder.h"
#include "job/data/image/formats/pixel_buffer.h"
#include "job/data/image/image.h"

namespace sluice::image {

// The stored image is upright once it is mirrored and then transposed.
struct Orientation {
  bool mirror_x = false;
  bool mirror_y = false;
  bool transpose = false;

  // EXIF data that is damaged or says nothing leaves the image as it is stored.
  static Orientation FromExif(std::string_view exif);

  Size Upright(Size stored) const;
  absl::StatusOr<Decoded> Upright(const Decoded& stored, PixelBuffer& buffer) const;
  // Where a box of the upright image lies in the stored one.
  Box Stored(Box box, Size stored) const;
};

}  // namespace sluice::image
