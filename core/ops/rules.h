// Pieces that several ops' definitions share.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"

namespace sluice::ops {

using Types = std::vector<TensorType>;
using Signatures = std::vector<Signature>;

inline constexpr Placement kBroadcast = Placement::Broadcast();
inline constexpr Placement kPartial = Placement::Partial();
inline constexpr Placement kSplitBatch = Placement::Split(0);
inline constexpr Placement kSplitChannels = Placement::Split(1);

// Checks that `type` is f32, f16 or bf16 with this many axes. `what` is such as "Conv2d input".
absl::Status CheckFloats(std::string_view what, const TensorType& type, int64_t rank);
// Checks that it is f32, f16 or bf16.
absl::Status CheckFloatType(std::string_view what, const TensorType& type);

// Shape rules: that of the first input, and f32 of the attribute `shape`.
absl::StatusOr<Types> LikeFirst(const KernelSpec& spec);
absl::StatusOr<Types> InferFromShapeAttr(const KernelSpec& spec);

// The height and width after a window of `size` slides over `image`.
absl::StatusOr<Shape> SlideWindow(std::string_view op, const Shape& image, const Shape& size,
                                  const Window& window);

// The shardings of an op that treats each channel of each image by itself.
Signatures SplitSamplesOrChannels(const KernelSpec& spec, const Parts& parts);

// The layout rule that gives the output the first input's layout.
void KeepLayout(KernelSpec& spec, const Target& target);

// The layout rule that makes every operand channels-last.
void UseChannelsLast(KernelSpec& spec, const Target& target);

// These two are the rules of a product that may have an epilogue.
std::vector<InPlace> OverResidual(const KernelSpec& spec);
Streams ProductStreams(const KernelSpec& spec);

}  // namespace sluice::ops
