#include "kernels/shared/grid_sample.h"

#include <algorithm>

#include "core/backend/kernel_spec.h"

namespace sluice {
namespace {

Planes PlanesOf(const TensorType& type, int64_t channel_axis, int64_t width_axis) {
  const std::vector<int64_t> strides = type.strides();
  return {FormatOf(type.dtype), strides[0], strides[channel_axis], strides[width_axis]};
}

}  // namespace

GridGeometry GridGeometryOf(const KernelSpec& spec) {
  using Mode = GridSampleOptions::Mode;
  const bool gradient = spec.inputs.size() == 3;
  const TensorType& x = spec.inputs[gradient ? 1 : 0];
  const TensorType& grid = spec.inputs.back();
  const TensorType& y = (gradient ? spec.inputs : spec.outputs)[0];
  const auto [mode, padding, aligned] = spec.attrs.As<GridSampleOptions>();
  const int64_t last = x.rank() - 1;
  GridGeometry geometry{.padding = padding,
                        .axis_taps = mode == Mode::kNearest ? 1 : (mode == Mode::kBilinear ? 2 : 4),
                        .rank = static_cast<int>(last - 1),
                        .samples = x.shape[0],
                        .channels = x.shape[1],
                        .pixels = 1,
                        .points = 1,
                        .x = PlanesOf(x, 1, last),
                        .grid = PlanesOf(grid, last, last - 1),
                        .y = PlanesOf(y, 1, last)};
  for (int axis = 0; axis < geometry.rank; ++axis) {
    const auto size = static_cast<int32_t>(x.shape[last - axis]);
    const float rate = static_cast<float>(aligned ? size - 1 : size) / 2;
    // With a scale of 0, an infinite coordinate would have no position, and 3e38 would be inside.
    geometry.axes[axis] = {size, static_cast<uint32_t>(geometry.pixels), std::max(rate, 0x1p-100F),
                           aligned ? 0 : -0.5F, rate};
    geometry.pixels *= size;
    geometry.points *= y.shape[last - axis];
  }
  return geometry;
}

}  // namespace sluice
