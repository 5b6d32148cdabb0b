// cuDNN's three convolution operations in two dimensions, as plain loops, and the elements that the
// simulated libraries share.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/shared/float_format.h"

namespace sluice::gpu_sim {

// The elements of a library's operand.
struct Floats {
  void* data = nullptr;
  FloatFormat format = FloatFormat::kF32;
  bool tf32 = false;  // Reading keeps 10 bits of the mantissa.

  int64_t width() const { return format == FloatFormat::kF32 ? 4 : 2; }
  double Read(int64_t offset) const {
    const float value =
        WithElement(format, [&]<typename T>(T) { return Widen(static_cast<const T*>(data)[offset]); });
    return tf32 ? BitCast<float>(BitCast<uint32_t>(value) & ~0x1fffU) : value;
  }
  void Write(int64_t offset, double value) const {
    WithElement(format,
                [&]<typename T>(T) { static_cast<T*>(data)[offset] = Narrow<T>(static_cast<float>(value)); });
  }
};

// Dimensions are N,C,H,W, or K,C,R,S for a filter.
struct StridedTensor {
  std::vector<int64_t> dimensions;
  std::vector<int64_t> strides;
  Floats elements;

  // The elements from the first to the last.
  int64_t extent() const;
};

using Index = std::array<int64_t, 4>;

inline int64_t OffsetOf(const StridedTensor& tensor, const Index& index) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) offset += index[axis] * tensor.strides[axis];
  return offset;
}

template <typename Visit>
void ForEachIndex(const std::vector<int64_t>& dimensions, Visit visit) {
  for (int64_t a = 0; a < dimensions[0]; ++a) {
    for (int64_t b = 0; b < dimensions[1]; ++b) {
      for (int64_t c = 0; c < dimensions[2]; ++c) {
        for (int64_t d = 0; d < dimensions[3]; ++d) visit(Index{a, b, c, d});
      }
    }
  }
}

struct Convolution {
  enum Role : uint8_t { kImage, kFilter, kResponse };

  std::array<StridedTensor, 3> tensors;  // By role: x or dx, w or dw, y or dy.
  Role result = kResponse;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<int64_t> pre_paddings;
  bool flips_filter = false;  // A true convolution, not a cross-correlation.
  float alpha = 1;
  float beta = 0;

  void Compute() const;
};

}  // namespace sluice::gpu_sim
