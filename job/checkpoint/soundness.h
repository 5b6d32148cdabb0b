// Which state is fit to be saved, in a checkpoint or as a run's model.
#pragma once

#include "core/initializer.h"
#include "core/tensor.h"

namespace sluice::checkpoint {

// Whether it has a NaN, or an infinity although it began with none. A mask or a running minimum has
// infinities from the start.
bool HasDiverged(const Tensor& tensor, const Initializer& initializer);

}  // namespace sluice::checkpoint
