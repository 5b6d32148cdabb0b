// What random erasing leaves.
#pragma once

#include "job/data/image/image.h"
#include "job/data/image/transforms/random.h"

namespace sluice::image {

// Fills `area` with the codes (see kNoiseZero) of independent standard normal values.
void FillWithNoise(const View& area, Random& random);

}  // namespace sluice::image
