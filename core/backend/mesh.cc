#include "core/backend/mesh.h"

#include <algorithm>
#include <tuple>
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

bool LiesWithin(size_t inner_axis, Placement inner, size_t outer_axis, Placement outer) {
  return inner.split() && outer.split() && inner.dim == outer.dim && inner_axis != outer_axis &&
         std::tuple(inner.groups, inner_axis == kContextAxis, inner_axis) >
             std::tuple(outer.groups, outer_axis == kContextAxis, outer_axis);
}

Mesh Mesh::Of(const Sizes& sizes) {
  Mesh mesh({{"micro-batch", sizes.micro_batches},
             {"pipeline", sizes.stages},
             {"data", sizes.data},
             {"expert", sizes.expert},
             {"context", sizes.context},
             {"tensor", sizes.tensor}});
  mesh.interleave_ = sizes.interleave;
  mesh.fixed_shares_ = sizes.fixed_shares;
  return mesh;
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

Range Mesh::ShareOn(size_t axis, int64_t total, int coordinate) const {
  const int64_t each = fixed_shares_ && axis == kMicroAxis ? size(kDataAxis) : 1;
  const Range first = ShareOf(total, size(axis) * each, coordinate * each);
  const Range last = ShareOf(total, size(axis) * each, (coordinate + 1) * each - 1);
  return {first.begin, last.begin + last.size - first.begin};
}

Box Mesh::Cut(const Shape& shape, const Sharding& sharding, int rank, Shape& groups_by_axis) const {
  Box box{Shape(shape.size(), 0), shape, shape};
  for (size_t axis = 0; axis < sharding.size(); ++axis) {
    if (!sharding[axis].split()) continue;
    const auto is_outer = [&](size_t other, size_t than) {
      return LiesWithin(than, sharding[than], other, sharding[other]);
    };
    std::vector<size_t> nest{axis};
    bool outermost = true;
    for (size_t other = 0; other < sharding.size(); ++other) {
      outermost &= !is_outer(other, axis);
      if (is_outer(axis, other)) nest.push_back(other);
    }
    const int64_t dim = sharding[axis].dim;
    if (!outermost || shape[dim] == 0) continue;
    std::ranges::sort(nest, is_outer);
    // The rank has `length` elements of each of its `groups`.
    int64_t groups = 1;
    int64_t length = shape[dim];
    for (int64_t all_groups = 1; const size_t each : nest) {
      const Placement& cut = sharding[each];
      if (std::exchange(all_groups, cut.groups) < cut.groups) {
        const int64_t period = shape[dim] / cut.groups;
        groups *= std::exchange(length, period) / period;
      }
      const Range share = ShareOn(each, length / cut.unit, Coordinate(rank, each));
      box.starts[dim] += share.begin * cut.unit;
      length = share.size * cut.unit;
      if (each < groups_by_axis.size()) groups_by_axis[each] = groups;
    }
    box.shape[dim] = groups * length;
  }
  return box;
}

Box Mesh::BoxOf(const Shape& shape, const Sharding& sharding, int rank) const {
  Shape none;
  return Cut(shape, sharding, rank, none);
}

int64_t Mesh::LocalGroups(const Shape& shape, const Sharding& sharding, size_t axis, int rank) const {
  Shape groups(sharding.size(), sharding[axis].groups);
  Cut(shape, sharding, rank, groups);
  return groups[axis];
}

}  // namespace sluice
