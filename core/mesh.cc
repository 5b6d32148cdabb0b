#include "core/mesh.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace sluice {

Range ShareOf(int64_t total, int64_t parts, int64_t index) {
  const int64_t base = total / parts;
  const int64_t longer = total % parts;
  return {index * base + std::min(index, longer), base + (index < longer ? 1 : 0)};
}

std::string ToString(const Sharding& sharding) {
  return absl::StrJoin(sharding, ",", [](std::string* out, const Placement& placement) {
    if (placement.split())
      absl::StrAppend(out, "S", placement.dim);
    else
      absl::StrAppend(out, placement.partial() ? "P" : "B");
  });
}

int Mesh::ranks() const { return axes_.empty() ? 1 : axes_[0].size * Stride(0); }

int Mesh::Stride(size_t axis) const {
  int stride = 1;
  for (size_t inner = axis + 1; inner < axes_.size(); ++inner) stride *= axes_[inner].size;
  return stride;
}

int Mesh::Coordinate(int rank, size_t axis) const { return rank / Stride(axis) % axes_[axis].size; }

std::vector<int64_t> Mesh::Group(int rank, size_t axis) const {
  std::vector<int64_t> group(axes_[axis].size);
  for (int i = 0; i < axes_[axis].size; ++i) group[i] = rank + (i - Coordinate(rank, axis)) * Stride(axis);
  return group;
}

Box Mesh::BoxOf(const Shape& shape, const Sharding& sharding, int rank) const {
  Box box{Shape(shape.size(), 0), shape};
  for (size_t axis = 0; axis < sharding.size(); ++axis) {
    if (!sharding[axis].split()) continue;
    const int64_t dim = sharding[axis].dim;
    const Range share = ShareOf(box.shape[dim], axes_[axis].size, Coordinate(rank, axis));
    box.starts[dim] += share.begin;
    box.shape[dim] = share.size;
  }
  return box;
}

}  // namespace sluice
