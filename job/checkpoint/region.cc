#include <algorithm>
#include <cstring>

#include "job/checkpoint/manifest.h"

namespace sluice::checkpoint {
namespace {

struct AxisCopy {
  std::vector<Overlap> overlaps;
  int64_t from_stride = 0;  // In bytes.
  int64_t to_stride = 0;
};

// Within an index of the last of `axes`, both sides have the same bytes.
void CopyAxes(std::span<const AxisCopy> axes, const char* source, char* destination) {
  const AxisCopy& axis = axes[0];
  for (const auto& [indices, from, to] : axis.overlaps) {
    const int64_t count = indices.end - indices.begin;
    if (axes.size() == 1) {
      std::memcpy(destination + to * axis.to_stride, source + from * axis.from_stride,
                  count * axis.to_stride);
      continue;
    }
    for (int64_t i = 0; i < count; ++i)
      CopyAxes(axes.subspan(1), source + (from + i) * axis.from_stride,
               destination + (to + i) * axis.to_stride);
  }
}

}  // namespace

Shape ShapeOf(const Region& region) {
  Shape shape(region.size());
  for (size_t axis = 0; axis < region.size(); ++axis) {
    for (const Interval interval : region[axis]) shape[axis] += interval.end - interval.begin;
  }
  return shape;
}

Region WholeRegion(const Shape& shape) {
  Region region;
  for (const int64_t size : shape) region.push_back({{0, size}});
  return region;
}

std::vector<Overlap> OverlapsOf(const Indices& from, const Indices& to) {
  std::vector<Overlap> overlaps;
  int64_t before_a = 0;
  int64_t before_b = 0;
  for (auto a = from.begin(), b = to.begin(); a != from.end() && b != to.end();) {
    const Interval both{std::max(a->begin, b->begin), std::min(a->end, b->end)};
    if (both.begin < both.end)
      overlaps.push_back({both, before_a + both.begin - a->begin, before_b + both.begin - b->begin});
    if (a->end < b->end) {
      before_a += a->end - a->begin;
      ++a;
    } else {
      before_b += b->end - b->begin;
      ++b;
    }
  }
  return overlaps;
}

void CopyOverlap(const Region& from, const Tensor& source, const Region& to, const Tensor& destination) {
  if (source.size() == 0 || destination.size() == 0) return;
  std::vector<AxisCopy> axes;
  int64_t from_stride = source.bytes();
  int64_t to_stride = destination.bytes();
  for (size_t axis = 0; !std::equal(from.begin() + axis, from.end(), to.begin() + axis); ++axis) {
    from_stride /= source.shape()[axis];
    to_stride /= destination.shape()[axis];
    axes.push_back({OverlapsOf(from[axis], to[axis]), from_stride, to_stride});
  }
  if (axes.empty())
    std::memcpy(destination.data(), source.data(), source.bytes());
  else
    CopyAxes(axes, static_cast<const char*>(source.data()), static_cast<char*>(destination.data()));
}

}  // namespace sluice::checkpoint
