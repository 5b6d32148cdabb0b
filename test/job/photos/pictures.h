// Tiny image files, made on the spot.
#pragma once

#include <string>
#include <vector>

namespace sluice::test {

// A BMP of 24x20 pixels, which are all `level`, or else noise that follows from `seed`.
std::string GreyBmp(int level);
std::string NoisyBmp(int seed);

// `root`/CLASS/0.bmp and so on, each of other noise.
void WritePhotos(const std::string& root, const std::vector<std::string>& classes, int each);

}  // namespace sluice::test
