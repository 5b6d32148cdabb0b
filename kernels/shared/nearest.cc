#include "kernels/shared/nearest.h"

#include "core/backend/kernel_spec.h"
#include "core/ops/ops.h"

namespace sluice {

NearestGeometry NearestGeometryOf(const KernelSpec& spec, bool gradient) {
  const TensorType& source = (gradient ? spec.outputs : spec.inputs)[0];
  const Shape& from = source.shape;
  const Shape& to = (gradient ? spec.inputs : spec.outputs)[0].shape;
  const bool planar = source.layout.row_major();
  return {.planes = planar ? from[0] * from[1] : from[0],
          .y = {from[2], to[2], spec.attrs.As<ops::UpsampleAttrs>().step_y},
          .x = {from[3], to[3], spec.attrs.As<ops::UpsampleAttrs>().step_x},
          .depth = planar ? 1 : from[1]};
}

}  // namespace sluice
