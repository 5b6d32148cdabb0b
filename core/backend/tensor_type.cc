#include "core/backend/tensor_type.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace sluice {
namespace {

// With a width that the compiler knows, each element is one load and one store.
template <int64_t kWidth>
void CopyStrided(const char* source, int64_t stride, int64_t count, char* destination) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(destination + i * kWidth, source + i * stride * kWidth, kWidth);
}

}  // namespace

Layout::Layout(std::vector<int64_t> order) : order_(std::move(order)) {
  if (std::ranges::is_sorted(order_)) order_.clear();
}

Layout Layout::ChannelsLast(size_t rank) {
  std::vector<int64_t> order = Layout().Order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return Layout(order);
}

std::vector<int64_t> Layout::Order(size_t rank) const {
  if (!row_major()) return order_;
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int64_t> TensorType::strides() const {
  std::vector<int64_t> result(shape.size());
  const std::vector<int64_t> order = layout.Order(shape.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    result[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return result;
}

bool TensorType::SameOrderAs(const Layout& other) const {
  const auto long_axes = [&](const Layout& of) {
    std::vector<int64_t> order = of.Order(shape.size());
    std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
    return order;
  };
  return long_axes(layout) == long_axes(other);
}

std::string ToString(const TensorType& type) {
  std::string text = absl::StrCat(NameOf(type.dtype), ToString(type.shape));
  if (type.layout.row_major()) return text;
  return absl::StrCat(text, "{", absl::StrJoin(type.layout.Order(type.shape.size()), ","), "}");
}

void Relayout(const TensorType& type, const void* source, const Layout& to, void* destination) {
  const int64_t count = type.size();
  if (count == 0) return;
  if (type.SameOrderAs(to)) {
    std::memcpy(destination, source, type.bytes());
    return;
  }
  const int64_t width = SizeOf(type.dtype);
  const std::vector<int64_t> strides = type.strides();
  const auto copy_row = width == 1   ? CopyStrided<1>
                        : width == 2 ? CopyStrided<2>
                        : width == 4 ? CopyStrided<4>
                                     : CopyStrided<8>;
  std::vector<int64_t> order = to.Order(type.shape.size());
  const int64_t innermost = order.back();
  order.pop_back();
  std::vector<int64_t> index(order.size());
  int64_t offset = 0;
  for (int64_t i = 0; i < count; i += type.shape[innermost]) {
    copy_row(static_cast<const char*>(source) + offset * width, strides[innermost], type.shape[innermost],
             static_cast<char*>(destination) + i * width);
    for (size_t level = order.size(); level-- > 0;) {
      const int64_t axis = order[level];
      offset += strides[axis];
      if (++index[level] < type.shape[axis]) break;
      offset -= strides[axis] * type.shape[axis];
      index[level] = 0;
    }
  }
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; amount >= 1024; ++prefix) amount /= 1024;
  return absl::StrFormat("%.1f %ciB", amount, *prefix);
}

}  // namespace sluice
