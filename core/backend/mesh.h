// Ranks arranged on named axes, and how a tensor is spread over them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace sluice {

inline constexpr int kMaxRanks = 1 << 16;

struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

// Part `index` of `total` items cut into `parts`. The first `total % parts` parts get one item more.
Range ShareOf(int64_t total, int64_t parts, int64_t index);

// How a tensor is spread along one mesh axis.
struct Placement {
  enum class Kind : uint8_t {
    kBroadcast,  // Each rank has all of it.
    kSplit,      // Each rank has its ShareOf the axis `dim`.
    kPartial,    // It is the sum of what the ranks have.
  };
  Kind kind = Kind::kBroadcast;
  int64_t dim = 0;
  // A split may cut just the middle factor of an axis of size groups * n * unit. Rows [batch * time] are cut
  // between samples with a unit of `time`; columns [3 * heads * size] are cut between heads with 3 groups.
  int64_t groups = 1;
  int64_t unit = 1;

  static constexpr Placement Broadcast() { return {}; }
  static constexpr Placement Split(int64_t dim) { return {Kind::kSplit, dim}; }
  static constexpr Placement Partial() { return {Kind::kPartial, 0}; }

  bool broadcast() const { return kind == Kind::kBroadcast; }
  bool split() const { return kind == Kind::kSplit; }
  bool partial() const { return kind == Kind::kPartial; }
  bool operator==(const Placement&) const = default;
};

// The shape with a split's groups as an axis of their own, so that each part is one range of the next axis.
Shape FactoredShape(Shape shape, Placement cut);

// One Placement for each mesh axis.
using Sharding = std::vector<Placement>;

std::string ToString(const Sharding& sharding);  // "S0,B", or with groups and a unit "S1(3,64)"

// The axes of a job's mesh, from the outermost. Micro-batches are spread in time as the others are in space.
// Nothing is split over stages: each node runs on one.
inline constexpr size_t kMicroAxis = 0;
inline constexpr size_t kStageAxis = 1;
inline constexpr size_t kDataAxis = 2;
inline constexpr size_t kExpertAxis = 3;  // Data parallel, except in layers of experts.
inline constexpr size_t kContextAxis = 4;
inline constexpr size_t kTensorAxis = 5;
inline constexpr size_t kMeshAxes = 6;

inline constexpr size_t kBatchAxes[] = {kMicroAxis, kDataAxis, kExpertAxis};
constexpr bool CutsBatch(size_t axis) { return axis <= kExpertAxis; }

// Whether the first of two splits of one dimension cuts the parts that the second has left. Splits with more
// groups come later, and otherwise those of later axes; but the context's are last, since attention divides a
// tensor-parallel rank's heads.
bool LiesWithin(size_t inner_axis, Placement inner, size_t outer_axis, Placement outer);

// A tensor's axis is cut into so many parts, then each of those again, and so on.
using Parts = std::vector<int>;
// The sizes of the last parts, in order.
Shape NestedShares(int64_t total, const Parts& parts);

// The part of a whole tensor that one rank holds. Along an axis with groups it has a piece of each, and
// `starts` is that of the first.
struct Box {
  Shape starts;
  Shape shape;
  Shape whole;
};

// Ranks are numbered row-major over the axes.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };

  struct Sizes {
    int micro_batches = 1;
    int stages = 1;
    int data = 1;
    int tensor = 1;
    int expert = 1;
    int context = 1;
    int interleave = 1;
    // The micro-batches and the data ranks cut the batch as one axis would, so that only their product
    // counts.
    bool fixed_shares = false;
  };

  Mesh() = default;
  explicit Mesh(std::vector<Axis> axes) : axes_(std::move(axes)) {}
  static Mesh Of(const Sizes& sizes);
  static Mesh Of(int micro_batches, int stages, int data, int tensor) {
    return Of({micro_batches, stages, data, tensor});
  }

  const std::vector<Axis>& axes() const { return axes_; }
  int size(size_t axis) const { return axes_[axis].size; }
  int ranks() const;
  int Coordinate(int rank, size_t axis) const;
  // The rank that differs from `rank` only in having this coordinate.
  int Neighbour(int rank, size_t axis, int coordinate) const;
  // The ranks that differ from `rank` on `axis` alone, itself included.
  std::vector<int64_t> Group(int rank, size_t axis) const;
  Range ShareOn(size_t axis, int64_t total, int coordinate) const;
  Box BoxOf(const Shape& shape, const Sharding& sharding, int rank) const;
  // Of the groups of the split on `axis`, the number that outer splits leave this rank.
  int64_t LocalGroups(const Shape& shape, const Sharding& sharding, size_t axis, int rank) const;

  bool fixed_shares() const { return fixed_shares_; }
  // The graph's stages are dealt out in turn, so that each rank has `interleave` of them.
  int interleave() const { return interleave_; }
  int HostOf(int stage) const { return stage % size(kStageAxis); }

 private:
  Box Cut(const Shape& shape, const Sharding& sharding, int rank, Shape& groups_by_axis) const;
  int Stride(size_t axis) const;

  std::vector<Axis> axes_;
  int interleave_ = 1;
  bool fixed_shares_ = false;
};

}  // namespace sluice
