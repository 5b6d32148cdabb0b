// Resampling, a row of the result at a time: down, into a line that stays in the cache, and then across.
#include <algorithm>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/widening.h"

namespace sluice::cpu {
namespace {

// to = the weighted sum of `taps` runs of `length`, which follow one another from `from`.
void Blend(const float* weights, int64_t taps, const float* from, int64_t length, float* __restrict to) {
  bool begun = false;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const float first = weights[tap];
    if (first == 0) continue;
    const float* a = from + tap * length;
    const bool paired = tap + 1 < taps && weights[tap + 1] != 0;
    const float second = paired ? weights[++tap] : 0;
    const float* b = a + length;
    const auto pass = [&](auto value) {
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) to[i] = value(i);
    };
    if (std::exchange(begun, true)) {
      paired ? pass([&](int64_t i) { return to[i] + first * a[i] + second * b[i]; })
             : pass([&](int64_t i) { return to[i] + first * a[i]; });
    } else {
      paired ? pass([&](int64_t i) { return first * a[i] + second * b[i]; })
             : pass([&](int64_t i) { return first * a[i]; });
    }
  }
  if (!begun) std::fill_n(to, length, 0);
}

// The same for each of `count` results of one element. kTaps is `taps`, unless it is 0.
template <int kTaps>
void BlendEach(const float* table, int64_t taps, const float* line, int64_t count, float* __restrict to) {
  if (kTaps > 0) taps = kTaps;
  for (int64_t x = 0; x < count; ++x, table += 1 + taps) {
    const float* from = line + static_cast<int>(table[0]);
    float sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) sum += table[1 + tap] == 0 ? 0 : table[1 + tap] * from[tap];
    to[x] = sum;
  }
}

class ResampleKernel final : public CpuKernel {
 public:
  ResampleKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        from_(spec.inputs[0].shape),
        to_(spec.outputs[0].shape),
        depth_(spec.inputs[0].layout.row_major() ? 1 : from_[1]),
        row_taps_(spec.inputs[1].shape[1] - 1),
        column_taps_(spec.inputs[2].shape[1] - 1),
        parts_(context.PartsFor(spec.inputs[0].size() + spec.outputs[0].size())),
        line_(Reserve<float>(from_[3] * depth_, parts_)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t length = from_[3] * depth_;
    context().Parallel(parts_, [&](int part) {
      float* line = line_.In(args, part);
      const Range own = ShareOf(to_[0] * to_[1] / depth_ * to_[2], parts_, part);
      for (int64_t row = own.begin; row < own.begin + own.size; ++row) {
        const float* down = Input(args, 1) + row % to_[2] * (1 + row_taps_);
        Blend(down + 1, row_taps_,
              Input(args, 0) + (row / to_[2] * from_[2] + static_cast<int64_t>(down[0])) * length, length,
              line);
        Across(Input(args, 2), line, Output<float>(args) + row * to_[3] * depth_);
      }
    });
    return absl::OkStatus();
  }

 private:
  void Across(const float* table, const float* line, float* to) const {
    if (depth_ == 1) {
      const auto blend = column_taps_ == 1   ? BlendEach<1>
                         : column_taps_ == 2 ? BlendEach<2>
                         : column_taps_ == 4 ? BlendEach<4>
                                             : BlendEach<0>;
      return blend(table, column_taps_, line, to_[3], to);
    }
    for (int64_t x = 0; x < to_[3]; ++x, table += 1 + column_taps_)
      Blend(table + 1, column_taps_, line + static_cast<int64_t>(table[0]) * depth_, depth_, to + x * depth_);
  }

  Shape from_;
  Shape to_;
  int64_t depth_;  // The elements of a pixel that lie together.
  int64_t row_taps_;
  int64_t column_taps_;
  int parts_;
  Scratch<float> line_;
};

std::unique_ptr<CpuKernel> MakeResample(const KernelSpec& spec, const Context& context) {
  return Widening(Make<ResampleKernel>, spec, context);
}

const KernelEntry kResampleEntry(ops::kResample, MakeResample);

}  // namespace
}  // namespace sluice::cpu
