// Pictures for the tests, and what make_expected.py recorded.
#pragma once

#include <array>
#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "job/data/image/recipe.h"
#include "job/data/image/transforms/vector/loops.h"

namespace sluice::image::test {

struct Picture {
  explicit Picture(Size size) : size(size), bytes(size.pixels() * kChannels) {}
  // From [height,width,3].
  explicit Picture(const Tensor& tensor);

  View view() { return {bytes.data(), size, int64_t{size.width} * kChannels}; }

  Size size;
  std::vector<uint8_t> bytes;
};

inline constexpr std::array kKinds = {Recipe::Kind::kCentreCrop, Recipe::Kind::kCropFlip,
                                      Recipe::Kind::kPadFlip, Recipe::Kind::kSwin};

Tensor Expected(const std::string& name);

// The results whose names begin with the word `kind`. `arguments` reads the rest of the name.
struct Case {
  std::string name;
  std::istringstream arguments;
  Picture expected;
};
std::vector<Case> Cases(std::string_view kind);

Picture NoisePicture(Size size);
std::string Bmp(const Picture& picture);
std::string Jpeg();

// Those that this CPU can run.
std::vector<const PixelLoops*> AllLoops();

Picture CropAndResize(const PixelLoops& loops, Filter filter, Picture source, Box box, Size size, bool flip);
Picture Prepared(const Recipe& recipe, std::string_view file, uint64_t key);

struct Difference {
  int largest = 0;
  double mean = 0;  // Of the magnitudes.
};
Difference Compare(const Picture& a, const Picture& b);

}  // namespace sluice::image::test
