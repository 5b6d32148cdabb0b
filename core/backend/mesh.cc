#include "core/backend/mesh.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace sluice {

Range ShareOf(int64_t total, int64_t parts, int64_t index) {
  const int64_t base = total / parts;
  const int64_t longer = total % parts;
  return {index * base + std::min(index, longer), base + (index < longer ? 1 : 0)};
}

Shape FactoredShape(Shape shape, Placement cut) {
  if (cut.groups == 1) return shape;
  shape[cut.dim] /= cut.groups;
  shape.insert(shape.begin() + cut.dim, cut.groups);
  return shape;
}

std::string ToString(const Sharding& sharding) {
  return absl::StrJoin(sharding, ",", [](std::string* out, const Placement& placement) {
    if (!placement.split()) return absl::StrAppend(out, placement.partial() ? "P" : "B");
    absl::StrAppend(out, "S", placement.dim);
    if (placement != Placement::Split(placement.dim))
      absl::StrAppend(out, "(", placement.groups, ",", placement.unit, ")");
  });
}

Shape NestedShares(int64_t total, const Parts& parts) {
  Shape shares{total};
  for (const int count : parts) {
    for (const int64_t share : std::exchange(shares, {})) {
      for (int part = 0; part < count; ++part) shares.push_back(ShareOf(share, count, part).size);
    }
  }
  return shares;
}

Mesh Mesh::Of(int micro_batches, int stages, int data, int tensor) {
  return Mesh({{"micro-batch", micro_batches}, {"pipeline", stages}, {"data", data}, {"tensor", tensor}});
}

int Mesh::ranks() const { return axes_.empty() ? 1 : axes_[0].size * Stride(0); }

int Mesh::Stride(size_t axis) const {
  int stride = 1;
  for (size_t inner = axis + 1; inner < axes_.size(); ++inner) stride *= axes_[inner].size;
  return stride;
}

int Mesh::Coordinate(int rank, size_t axis) const { return rank / Stride(axis) % axes_[axis].size; }

int Mesh::Neighbour(int rank, size_t axis, int coordinate) const {
  return rank + (coordinate - Coordinate(rank, axis)) * Stride(axis);
}

std::vector<int64_t> Mesh::Group(int rank, size_t axis) const {
  std::vector<int64_t> group(axes_[axis].size);
  for (int i = 0; i < axes_[axis].size; ++i) group[i] = Neighbour(rank, axis, i);
  return group;
}

Box Mesh::BoxOf(const Shape& shape, const Sharding& sharding, int rank) const {
  Box box{Shape(shape.size(), 0), shape, shape};
  for (size_t axis = 0; axis < sharding.size(); ++axis) {
    const Placement& cut = sharding[axis];
    if (!cut.split()) continue;
    const int64_t step = cut.groups * cut.unit;
    const Range share = ShareOf(box.shape[cut.dim] / step, size(axis), Coordinate(rank, axis));
    box.starts[cut.dim] += share.begin * cut.unit;
    box.shape[cut.dim] = share.size * step;
  }
  return box;
}

}  // namespace sluice
