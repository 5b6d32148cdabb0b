#include "test/job/photos/pictures.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "test/job/files/scratch.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 24;  // Its rows need no padding.
constexpr int kHeight = 20;
constexpr int kBytes = kWidth * kHeight * 3;

std::string Bmp(const std::string& pixels) {
  constexpr int kHeaders = 54;
  constexpr int kOnePlaneOf24Bits = 1 | 24 << 16;
  std::string file = "BM";
  for (const int word :
       {kHeaders + kBytes, 0, kHeaders, 40, kWidth, kHeight, kOnePlaneOf24Bits, 0, kBytes, 0, 0, 0, 0}) {
    for (int shift = 0; shift < 32; shift += 8) file += static_cast<char>(word >> shift);
  }
  return file + pixels;
}

}  // namespace

std::string GreyBmp(int level) { return Bmp(std::string(kBytes, static_cast<char>(level))); }

std::string NoisyBmp(int seed) {
  std::mt19937 random(seed);
  std::string pixels(kBytes, 0);
  for (char& byte : pixels) byte = static_cast<char>(random());
  return Bmp(pixels);
}

void WritePhotos(const std::string& root, const std::vector<std::string>& classes, int each) {
  int seed = 0;
  for (const std::string& name : classes) {
    for (int i = 0; i < each; ++i)
      WriteBytes(absl::StrCat(root, "/", name, "/", i, ".bmp"), NoisyBmp(seed++));
  }
}

}  // namespace sluice::test
