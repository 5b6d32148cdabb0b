// Narrows trained weights for saving.
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace sluice {

// From f32 to 16 bits, each value goes to one of its two neighbours, the nearer more often, so that it is
// right on average. To the nearest, weights that began in 16 bits would lose every small change. The choices
// follow from the name and the index alone. Other types are just cast.
Tensor RoundWithoutBias(const Tensor& weight, DType dtype, std::string_view name);

}  // namespace sluice
