// What a checkpoint holds, and where. docs/checkpoints.md specifies the format, which every later release
// must read.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/tensor_type.h"
#include "core/base/names.h"

namespace sluice::checkpoint {

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  auto operator<=>(const Interval&) const = default;
};

// Some indices of one axis, in rising order.
using Indices = std::vector<Interval>;
// Some indices of each axis of a tensor. The elements that they select make a dense tensor themselves.
using Region = std::vector<Indices>;

Shape ShapeOf(const Region& region);
Region WholeRegion(const Shape& shape);

// Indices that two lists share, and their positions in each.
struct Overlap {
  Interval indices;
  int64_t from = 0;
  int64_t to = 0;
};
std::vector<Overlap> OverlapsOf(const Indices& from, const Indices& to);

// Copies the elements that two regions of one tensor share.
void CopyOverlap(const Region& from, const Tensor& source, const Region& to, const Tensor& destination);

struct Manifest {
  struct File {
    int64_t bytes = 0;
    uint32_t crc = 0;
  };
  struct Part {
    int64_t file = 0;  // Which has it under the variable's name.
    Region region;
  };
  struct Variable {
    TensorType type;  // Whole, and row-major.
    std::vector<Part> parts;
  };

  int64_t step = 0;
  std::map<std::string, std::string> notes;
  std::map<int64_t, File> files;  // By the rank that wrote each.
  std::map<std::string, Variable> variables;
};

inline constexpr int64_t kFormatVersion = 1;
// Ranks read a manifest from its file, so it need not fit a control message.
inline constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;

// The variable that counts the training steps.
inline constexpr char kStepVariable[] = "optimizer/step";
// Variables that only f16 training has. The second is an output of its steps too.
inline constexpr char kLossScale[] = "optimizer/loss_scale";
inline constexpr char kUpdates[] = "optimizer/updates";

std::string FormatManifest(const Manifest& manifest);
// Adds the last line, which is the checksum of the others.
std::string SealManifest(std::string lines);
bool MatchesSeal(std::string_view text);
// Also checks that each variable's parts hold each of its elements once.
absl::StatusOr<Manifest> ParseManifest(std::string_view text);

}  // namespace sluice::checkpoint
