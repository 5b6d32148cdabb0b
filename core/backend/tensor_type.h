// What the compiler knows of a tensor: element type, logical shape, and order in memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace sluice {

// The order of a dense tensor's axes in memory. Shapes stay logical (NCHW) whatever the layout.
class Layout {
 public:
  // Row-major, at any rank.
  Layout() = default;
  // `order` lists the logical axes from outermost to innermost.
  explicit Layout(std::vector<int64_t> order);
  // Axis 1 innermost: NHWC for images, OHWI for convolution weights.
  static Layout ChannelsLast(size_t rank);

  bool row_major() const { return order_.empty(); }
  std::vector<int64_t> Order(size_t rank) const;

  bool operator==(const Layout&) const = default;

 private:
  std::vector<int64_t> order_;
};

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;
  Layout layout;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t size() const { return ElementCount(shape); }
  int64_t bytes() const { return size() * SizeOf(dtype); }
  // In elements, for each logical axis.
  std::vector<int64_t> strides() const;
  // Whether `other` would put every element at the same address, as happens with axes of size 1.
  bool SameOrderAs(const Layout& other) const;

  bool operator==(const TensorType&) const = default;
};

std::string ToString(const TensorType& type);  // "f32[8,3,224,224]{0,2,3,1}"

// Copies host memory that holds `type` into the layout `to`.
void Relayout(const TensorType& type, const void* source, const Layout& to, void* destination);

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

std::string FormatBytes(int64_t bytes);  // "1.5 GiB"

}  // namespace sluice
