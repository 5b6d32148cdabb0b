#include "job/data/image/formats/pixel_buffer.h"

#include <new>

#include "core/base/status.h"
#include "job/data/image/decoder.h"

namespace sluice::image {
namespace {

constexpr int64_t kMostKept = int64_t{64} << 20;

// libjpeg-turbo writes a row past the caches if it is aligned for vectors, and ours are read at once. So
// every row starts this far beyond such an address.
constexpr int kVectorBytes = 16;
constexpr int kMisalignment = 8;
static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ % kVectorBytes == 0 && Decoded::kSlack % kVectorBytes == 0);

}  // namespace

absl::StatusOr<View> PixelBuffer::Hold(Size size, int bytes_per_pixel) {
  const int64_t stride =
      (int64_t{size.width} * bytes_per_pixel + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
  const int64_t needed = kMisalignment + stride * size.height + 2 * Decoded::kSlack;
  if (needed > capacity_) {
    bytes_.reset();
    bytes_.reset(new (std::nothrow) uint8_t[needed]);
    capacity_ = bytes_ ? needed : 0;
    if (!bytes_) return Invalid("there is no memory for ", size.width, "x", size.height, " pixels");
  }
  return View{bytes_.get() + Decoded::kSlack + kMisalignment, size, stride};
}

void PixelBuffer::Trim() {
  if (capacity_ > kMostKept) *this = {};
}

}  // namespace sluice::image
