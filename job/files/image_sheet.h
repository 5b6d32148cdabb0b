// Images to look at.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "core/tensor.h"

namespace sluice {

// Writes floats [N,C,H,W] of 1 or 3 channels as one PNG, with `columns` images in a row, or about a square
// of them. `black` and `white` are the values that stand for those.
absl::Status SaveImageSheet(const std::string& path, const Tensor& images, double black = 0, double white = 1,
                            int columns = 0);

}  // namespace sluice
