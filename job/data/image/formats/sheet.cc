#include <png.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/data/image/image.h"
#include "job/files/image_sheet.h"
#include "job/io/file_system.h"

namespace sluice {

absl::Status SaveImageSheet(const std::string& path, const Tensor& images, double black, double white,
                            int columns) {
  constexpr int64_t kGap = 2;
  constexpr uint8_t kGrey = 128;
  constexpr int64_t kMostSide = 1 << 14;
  RETURN_IF_ERROR(CheckOnHost("the images", images));
  const Shape& shape = images.shape();
  if (shape.size() != 4 || images.size() == 0 || (shape[1] != 1 && shape[1] != image::kChannels))
    return Invalid("the images are ", ToString(shape), ", but must be [N,C,H,W] with 1 or 3 channels");
  if (!std::isfinite(white - black) || white == black)
    return Invalid("black is ", black, " and white ", white, ", but they must be finite and differ");
  const int64_t across =
      std::min(shape[0], columns > 0 ? columns : static_cast<int64_t>(std::ceil(std::sqrt(shape[0]))));
  const int64_t width = across * (shape[3] + kGap) - kGap;
  const int64_t height = (shape[0] + across - 1) / across * (shape[2] + kGap) - kGap;
  if (std::max(width, height) > kMostSide)
    return Invalid("the sheet would be ", width, "x", height, ", but a side may have at most ", kMostSide,
                   " pixels");
  std::vector<uint8_t> pixels(width * height * shape[1], kGrey);
  const Tensor floats = images.Cast(DType::kF32);
  const float* value = floats.values<float>().data();
  for (int64_t plane = 0; plane < shape[0] * shape[1]; ++plane) {
    const int64_t sample = plane / shape[1];
    const int64_t corner = sample / across * (shape[2] + kGap) * width + sample % across * (shape[3] + kGap);
    for (int64_t i = 0; i < shape[2] * shape[3]; ++i) {
      const double level = std::fmin(std::fmax((*value++ - black) / (white - black), 0), 1);
      pixels[(corner + i / shape[3] * width + i % shape[3]) * shape[1] + plane % shape[1]] =
          static_cast<uint8_t>(std::lround(255 * level));
    }
  }
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<uint32_t>(width),
                .height = static_cast<uint32_t>(height),
                .format = shape[1] == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB};
  png_alloc_size_t bytes = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string file(bytes, '\0');
  if (png_image_write_to_memory(&png, file.data(), &bytes, 0, pixels.data(), 0, nullptr) == 0)
    return Failed("cannot encode ", path, ": ", png.message);
  return ReplaceFile(path, std::string_view(file).substr(0, bytes));
}

}  // namespace sluice
