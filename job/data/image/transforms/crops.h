// Which part of an image is kept, and which is erased.
#pragma once

#include "job/data/image/recipe.h"
#include "job/data/image/transforms/random.h"
#include "job/data/image/transforms/resize.h"

namespace sluice::image {

// timm's RandomResizedCropAndInterpolation: 8% to 100% of the area, at 3:4 to 4:3. Never empty.
Box DrawCrop(Size image, Random& random);
struct FlippedCrop {
  Box box;
  bool flip = false;
};
FlippedCrop DrawFlippedCrop(Size image, Random& random);
// Resizes [start, start + length) of an axis as if nothing lay round it.
Sampling CropSampling(double start, double length, int available, int output, bool flip);
// timm's RandomErasing: for one image in four, 2% to a third of the area, at 3:10 to 10:3. Otherwise empty.
Box DrawErasure(Size image, Random& random);

// By how much the decoder may reduce a training crop: it stays at least twice the output's size.
int MaxReduction(Box crop, Size output);

// torchvision's Resize and CenterCrop, and then a shift.
struct CentreCrop {
  Sampling across;
  Sampling down;
  Box covered;  // The rest of the output is black.
};
CentreCrop PlaceCentreCrop(Size image, int shorter_side, Size output, Shift shift);

}  // namespace sluice::image
