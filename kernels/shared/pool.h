// The geometry of max pooling and its gradient, which both back ends share.
#pragma once

#include "core/backend/kernel_spec.h"
#include "core/ops/ops.h"

namespace sluice {

// Along the height (0) or width (1), any struct that begins: pixels, windows, window size, stride, padding.
template <typename Axis>
Axis PoolAxisOf(const KernelSpec& spec, size_t axis) {
  const bool gradient = spec.inputs.size() == 2;
  return {(gradient ? spec.outputs : spec.inputs)[0].shape[2 + axis],
          (gradient ? spec.inputs : spec.outputs)[0].shape[2 + axis],
          spec.attrs.As<ops::PoolAttrs>().window[axis], spec.attrs.As<ops::PoolAttrs>().strides[axis],
          spec.attrs.As<ops::PoolAttrs>().pads[axis]};
}

}  // namespace sluice
