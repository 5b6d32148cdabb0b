// Tiny image files of every kind, and Pillow's pixels for them. make_expected.py has the names, such as
// "jpeg_420", "png_rgb_8", "webp_lossy" and "bmp_24".
#pragma once

#include <map>
#include <string>

#include "core/tensor.h"

namespace sluice::test {

struct SampleImage {
  std::string file;
  // Each is u8 [height,width,3]: "pixels", and for some "upright", "2", "4" and "8". A file to refuse has
  // none.
  Tensors expected;
};

const std::map<std::string, SampleImage>& SampleImages();

}  // namespace sluice::test
