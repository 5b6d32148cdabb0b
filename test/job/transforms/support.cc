#include "test/job/transforms/support.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "job/data/image/transforms/random.h"
#include "job/data/image/transforms/resize.h"
#include "job/files/safetensors.h"

namespace sluice::image::test {
namespace {

const Tensors& All() {
  static const Tensors kAll = LoadSafetensors("test/job/transforms/expected.safetensors").value();
  return kAll;
}

}  // namespace

Picture::Picture(const Tensor& tensor)
    : Picture(Size{static_cast<int>(tensor.shape()[1]), static_cast<int>(tensor.shape()[0])}) {
  std::ranges::copy(tensor.values<uint8_t>(), bytes.begin());
}

Tensor Expected(const std::string& name) { return All().at(name); }

std::vector<Case> Cases(std::string_view kind) {
  std::vector<Case> cases;
  for (const auto& [name, tensor] : All()) {
    if (name.starts_with(kind))
      cases.push_back({name, std::istringstream(name.substr(kind.size())), Picture(tensor)});
  }
  EXPECT_FALSE(cases.empty()) << kind;
  return cases;
}

Picture NoisePicture(Size size) {
  Picture picture(size);
  Random random(1);
  for (uint8_t& byte : picture.bytes) byte = static_cast<uint8_t>(random.Below(256));
  return picture;
}

std::string Bmp(const Picture& picture) {
  const auto [width, height] = picture.size;
  const int stride = (width * kChannels + 3) / 4 * 4;
  constexpr int kHeader = 54;
  std::string file = "BM";
  for (const int field :
       {kHeader + stride * height, 0, kHeader, 40, width, height, 1 | 24 << 16, 0, 0, 0, 0, 0, 0}) {
    file.append(reinterpret_cast<const char*>(&field), sizeof field);
  }
  file.resize(kHeader + stride * height);
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* pixel = &picture.bytes[(y * width + x) * kChannels];
      std::reverse_copy(pixel, pixel + kChannels, &file[kHeader + (height - 1 - y) * stride + x * kChannels]);
    }
  }
  return file;
}

std::string Jpeg() {
  const std::span<uint8_t> bytes = Expected("file jpeg").values<uint8_t>();
  return {bytes.begin(), bytes.end()};
}

std::vector<const PixelLoops*> AllLoops() {
  if (!__builtin_cpu_supports("avx2")) return {&baseline::kPixelLoops};
  return {&baseline::kPixelLoops, &avx2::kPixelLoops};
}

Picture CropAndResize(const PixelLoops& loops, Filter filter, Picture source, Box box, Size size, bool flip) {
  const auto sampling = [](int start, int length, int count, bool reversed) {
    return Sampling{static_cast<double>(start),
                    static_cast<double>(length) / count,
                    0,
                    count,
                    start,
                    start + length,
                    reversed};
  };
  Resizer resizer(loops, filter);
  const Box part = resizer.Plan(sampling(box.left, box.width, size.width, flip),
                                sampling(box.top, box.height, size.height, false));
  source.bytes.resize(source.bytes.size() + kOverread);
  source.bytes.shrink_to_fit();  // So that ASan sees any read beyond.
  Picture result(size);
  resizer.Run(source.view().row(part.top) + part.left * kChannels, source.view().stride, result.view());
  return result;
}

Picture Prepared(const Recipe& recipe, std::string_view file, uint64_t key) {
  Picture result(recipe.size);
  std::ranges::fill(result.bytes, 0xA5);
  EXPECT_EQ(Preparer(recipe).Prepare(file, key, result.bytes.data()).status(), absl::OkStatus());
  return result;
}

Difference Compare(const Picture& a, const Picture& b) {
  Difference difference;
  for (size_t i = 0; i < a.bytes.size(); ++i) {
    const int gap = std::abs(a.bytes[i] - b.bytes.at(i));
    difference.largest = std::max(difference.largest, gap);
    difference.mean += gap / static_cast<double>(a.bytes.size());
  }
  return difference;
}

}  // namespace sluice::image::test
