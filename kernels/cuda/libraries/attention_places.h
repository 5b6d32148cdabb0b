// Where a launch of attention, or of its gradient, finds each operand, whether or not q, k and v are stacked.
#pragma once

#include "core/backend/device.h"
#include "core/ops/attention.h"
#include "kernels/cuda/device/attention.h"

namespace sluice::cuda {

struct HeadsPlace {
  size_t number = 0;   // Among the inputs, or the outputs.
  int64_t offset = 0;  // In bytes.
  Shape strides;
};

class AttentionPlaces {
 public:
  enum Role : uint8_t { kQueries, kKeys, kValues, kResult, kLogSums, kResultGradient };

  explicit AttentionPlaces(const KernelSpec& given)
      : spec_(ops::Unstacked(given)),
        extras_(ops::AttentionExtrasOf(given)),
        stacked_(given.attrs.As<ops::AttentionAttrs>().stacked) {}

  // With an operand for each.
  const KernelSpec& spec() const { return spec_; }
  bool gradient() const { return spec_.op == &ops::kAttentionGrad; }

  // By their numbers in that spec.
  HeadsPlace Input(size_t number) const { return Place(spec_.inputs, number, stacked_); }
  HeadsPlace Output(size_t number) const { return Place(spec_.outputs, number, stacked_ && gradient()); }
  // By their numbers in a launch.
  const ops::AttentionExtras& extras() const { return extras_; }

 private:
  static HeadsPlace Place(const std::vector<TensorType>& types, size_t number, bool stacked) {
    const TensorType& type = types[number];
    Shape strides = type.strides();
    if (!stacked) return {number, 0, strides};
    if (number > kValues) return {number - kValues, 0, strides};
    const int64_t offset = static_cast<int64_t>(number) * strides[2] * SizeOf(type.dtype);
    return {0, offset, {3 * strides[0], strides[1], 3 * strides[2], 1}};
  }

  KernelSpec spec_;
  ops::AttentionExtras extras_;
  bool stacked_;
};

Heads HeadsAt(std::span<void* const> operands, const HeadsPlace& place);
// What attention and its gradient share.
AttentionOperands OperandsOf(const AttentionPlaces& places, const KernelArgs& args);

}  // namespace sluice::cuda
