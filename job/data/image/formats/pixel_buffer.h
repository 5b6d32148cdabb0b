// Memory for decoded pixels, kept from one image to the next.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "job/data/image/image.h"

namespace sluice::image {

class PixelBuffer {
 public:
  // Room for an image, with Decoded::kSlack round it. Earlier views are void.
  absl::StatusOr<View> Hold(Size size, int bytes_per_pixel = kChannels);
  // Gives the memory back if an unusually large image asked for it.
  void Trim();

 private:
  std::unique_ptr<uint8_t[]> bytes_;
  int64_t capacity_ = 0;
};

}  // namespace sluice::image
