// cuDNN's three convolution operations in two dimensions, as plain loops, and the elements that the
// simulated libraries share.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/float_format.h"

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
