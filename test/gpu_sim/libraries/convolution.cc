#include "test/gpu_sim/libraries/convolution.h"

namespace sluice::gpu_sim {
namespace {

std::vector<double> ReadAll(const StridedTensor& tensor) {
  std::vector<double> values(tensor.extent());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = tensor.elements.Read(i);
  return values;
}

}  // namespace

int64_t StridedTensor::extent() const {
  return OffsetOf(*this, {dimensions[0] - 1, dimensions[1] - 1, dimensions[2] - 1, dimensions[3] - 1}) + 1;
}

// Every term of the forward operation joins one element of each tensor. Each operation adds the product of
// two of them to the third.
void Convolution::Compute() const {
  const auto& [image, filter, response] = tensors;
  const int64_t group_channels = filter.dimensions[1];
  const int64_t group_filters = filter.dimensions[0] / (image.dimensions[1] / group_channels);
  const int first = (result + 1) % 3;
  const int second = (result + 2) % 3;
  const std::vector<double> left = ReadAll(tensors[first]);
  const std::vector<double> right = ReadAll(tensors[second]);
  std::vector<double> sums(tensors[result].extent());

  ForEachIndex(response.dimensions, [&](const Index& out) {
    ForEachIndex({1, 1, filter.dimensions[2], filter.dimensions[3]}, [&](const Index& tap) {
      Index in = {out[0], out[1] / group_filters * group_channels, 0, 0};
      for (const int axis : {2, 3}) {
        const int64_t step = flips_filter ? filter.dimensions[axis] - 1 - tap[axis] : tap[axis];
        in[axis] = out[axis] * strides[axis - 2] + step * dilations[axis - 2] - pre_paddings[axis - 2];
        if (in[axis] < 0 || in[axis] >= image.dimensions[axis]) return;
      }
      std::array at = {OffsetOf(image, in), OffsetOf(filter, {out[1], 0, tap[2], tap[3]}),
                       OffsetOf(response, out)};
      for (int64_t channel = 0; channel < group_channels; ++channel) {
        sums[at[result]] += left[at[first]] * right[at[second]];
        at[kImage] += image.strides[1];
        at[kFilter] += filter.strides[1];
      }
    });
  });

  ForEachIndex(tensors[result].dimensions, [&](const Index& index) {
    const int64_t offset = OffsetOf(tensors[result], index);
    const Floats& elements = tensors[result].elements;
    elements.Write(offset, alpha * sums[offset] + (beta == 0 ? 0 : beta * elements.Read(offset)));
  });
}

}  // namespace sluice::gpu_sim
