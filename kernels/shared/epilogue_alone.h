// For a back end whose kernel cannot do a product's epilogue.
#pragma once

#include "core/backend/kernel_spec.h"

namespace sluice {

// The elementwise op from the plain product, then the bias and the residual if any, to `product`'s outputs.
KernelSpec EpilogueAlone(const KernelSpec& product);

}  // namespace sluice
