// The geometry of gather, scatter, cumsum, concat, iota and random, which both back ends share.
#pragma once

#include <vector>

#include "core/backend/kernel_spec.h"
#include "kernels/shared/indexing_math.h"
#include "kernels/shared/iteration.h"

namespace sluice {

// `type` as it lies around the op's "axis".
AroundAxis SplitAtAxis(const KernelSpec& spec, const TensorType& type);

// What `type`, the operand that a gather or scatter indexes, holds of the axis.
HeldPlaces PlacesOf(const KernelSpec& spec, const TensorType& type);

Update UpdateOf(const KernelSpec& scatter);

// Where each input of a concat begins in its output.
std::vector<Shape> StartsOfParts(const KernelSpec& concat);

// An element's offset is its value.
BoxLoops IotaLoops(const KernelSpec& iota);
// An element's offset is its row-major index in the whole tensor, of which this rank may make only a share.
BoxLoops RandomLoops(const KernelSpec& random);

}  // namespace sluice
