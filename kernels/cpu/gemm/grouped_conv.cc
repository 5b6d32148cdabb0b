#include "kernels/cpu/gemm/grouped_conv.h"

#include <array>
#include <cmath>

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/phases.h"
#include "kernels/cpu/runtime/streaming.h"

namespace sluice::cpu {
namespace {

// In one product.
constexpr int64_t kPoints = int64_t{4} * kTileRows;

// What a pass reads through its taps, and the channels that it has in lanes.
class GroupedKernel : public CpuKernel {
 protected:
  GroupedKernel(const ConvShape& shape, bool gradient, const Context& context)
      : CpuKernel(context),
        batch_(shape.batch),
        inputs_(gradient ? shape.out_channels : shape.input.channels),
        taps_(shape.input.y.taps * shape.input.x.taps),
        phases_(PhasesOf(shape, gradient, inputs_)),
        zeros_(inputs_) {
    const int64_t channels = gradient ? shape.input.channels : shape.out_channels;
    product_ = {.group_inputs = inputs_ / shape.groups,
                .group_channels = channels / shape.groups,
                .channels = channels};
    for (const ConvPhase& phase : phases_) points_ += PointsOf(phase);
    parts_ = context.PartsFor(points_ * channels * taps_ * product_.group_inputs / 4);
  }

  int64_t PointsOf(const ConvPhase& phase) const {
    return batch_ * phase.patches.y.points * phase.patches.x.points;
  }

  // The processor does not foresee that both images are gone through from end to end, since each product
  // jumps about in them. So those from point `first` on fetch what comes `lead` points later. A product has
  // `results` for each of its points and channels.
  void FetchFrom(int64_t first, int64_t lead, double results, const float* images, const float* others,
                 GroupProduct& product) const {
    const auto& [y, x, inputs] = phases_[0].patches;
    const auto run = [&](const float* start, int64_t skipped, double floats_per_point) {
      const double bytes = floats_per_point * sizeof(float);
      return FetchedRun{reinterpret_cast<uintptr_t>(start) + skipped * sizeof(float) +
                            static_cast<int64_t>(bytes * static_cast<double>(first + lead)),
                        static_cast<int64_t>(
                            std::ceil(bytes * kFetchUnit / results / static_cast<double>(product.channels)))};
    };
    const int64_t rows_below = std::max<int64_t>(y.origin + (y.taps - 1) * y.tap_step, 0) + y.step - 1;
    product.ahead[0] =
        run(images, rows_below * x.pixels * inputs,
            static_cast<double>(batch_ * y.pixels * x.pixels * inputs) / static_cast<double>(points_));
    product.ahead[1] = run(others, 0, static_cast<double>(product.channels));
  }

  int64_t batch_;
  int64_t inputs_;
  int64_t taps_;
  std::vector<ConvPhase> phases_;
  std::vector<float> zeros_;
  GroupProduct product_;
  int64_t points_ = 0;
  int parts_ = 1;
};

// The forward pass or the input's gradient. A product's rows are points, and its depth is the taps.
class GroupedConv final : public GroupedKernel, public Leader {
 public:
  GroupedConv(const ConvShape& shape, bool gradient, bool relu, const Context& context)
      : GroupedKernel(shape, gradient, context),
        relu_(relu),
        transposes_(gradient && product_.group_channels > 1),
        tap_floats_(product_.group_inputs * product_.channels),
        pixels_(Reserve<const float*>(taps_ * kPoints, parts_)),
        weights_(Reserve<const float*>(taps_, parts_)),
        transposed_(Reserve<float>(transposes_ ? taps_ * tap_floats_ : 0)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    Lead(args, nullptr);
    return absl::OkStatus();
  }

  bool Leads(int parts, int64_t unit) const override {
    return phases_.size() == 1 && parts_ <= parts && product_.channels % unit == 0;
  }

  void Lead(const KernelArgs& args, const Follow* follow) const override {
    if (transposes_)
      context().Parallel(parts_, [&](int part) { TransposeGroups(args, ShareOf(taps_, parts_, part)); });
    context().Parallel(parts_, [&](int part) {
      // The phases take turns, since they write between each other's pixels.
      const int64_t bands = phases_.size() > 1 ? CeilDiv(PointsOf(phases_[0]), kPoints) : parts_;
      const Range own = ShareOf(bands, parts_, part);
      int64_t done = ShareOf(points_, parts_, part).begin;
      for (int64_t band = own.begin; band < own.begin + own.size; ++band) {
        for (const ConvPhase& phase : phases_)
          Run(args, phase, ShareOf(PointsOf(phase), bands, band), part, done, follow);
      }
    });
  }

 private:
  void TransposeGroups(const KernelArgs& args, Range taps) const {
    const int64_t rows = product_.group_inputs;
    const int64_t columns = product_.group_channels;
    for (int64_t tap = taps.begin; tap < taps.begin + taps.size; ++tap) {
      const float* from = Input(args, 1) + tap * tap_floats_;
      float* to = transposed_.In(args) + tap * tap_floats_;
      for (int64_t group = 0; group * columns < product_.channels; ++group, from += rows, to += columns) {
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t column = 0; column < columns; ++column)
            to[row * product_.channels + column] = from[column * inputs_ + row];
        }
      }
    }
  }

  void Run(const KernelArgs& args, const ConvPhase& phase, Range points, int part, int64_t& done,
           const Follow* follow) const {
    Progress progress(follow, part, points, product_.channels);
    const float** pixels = pixels_.In(args, part);
    const float* matrices = transposes_ ? transposed_.In(args) : Input(args, 1);
    std::ranges::transform(phase.taps, weights_.In(args, part),
                           [&](const Tap& tap) { return matrices + tap.weight * tap_floats_; });
    std::array<float*, kPoints> results{};
    GroupProduct product = product_;
    product.a = pixels;
    product.a_pitch = kPoints;
    product.b = weights_.In(args, part);
    product.depth = std::ssize(phase.taps);
    product.c = results.data();
    Point point(phase.patches, points.begin);
    ForEachBlock(points, kPoints, [&](Range some) {
      for (int64_t i = 0; i < RoundUp(some.size, kTileRows); ++i) {
        if (i < some.size && some.begin + i > points.begin) point.Advance(phase.patches);
        results[i] = Output(args) + phase.ResultPixel(point) * product.channels;
        FindTaps(phase.patches, Input(args, 0), point, phase.taps, zeros_.data(), pixels + i, kPoints);
      }
      product.rows = some.size;
      product.epilogue = EpilogueAt(args, relu_, 0, results[0] - Output(args));
      FetchFrom(done, phases_.size() > 1 ? std::ssize(phases_) * phase.patches.x.points : kPoints, 1,
                Input(args, 0), Output(args), product);
      code().gemm->multiply_groups(product);
      done += some.size;
      progress.Reach(some.begin + some.size);
    });
  }

  bool relu_;
  bool transposes_;
  int64_t tap_floats_;
  Scratch<const float*> pixels_;
  Scratch<const float*> weights_;
  Scratch<float> transposed_;
};

// A product's rows are the weights', and its depth is some of the points. Each thread sums its own points.
class GroupedWeightGradient final : public GroupedKernel {
 public:
  GroupedWeightGradient(const ConvShape& shape, const Context& context)
      : GroupedKernel(shape, /*gradient=*/false, context),
        rows_(taps_ * product_.group_inputs),
        pitch_(RoundUp(taps_, kTileRows)),
        pixels_(Reserve<const float*>(kDepth * pitch_, parts_)),
        results_(Reserve<float*>(std::max(rows_, pitch_), parts_)),
        layers_(Reserve<float>(rows_ * product_.channels, parts_ - 1)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(parts_, [&](int part) { Run(args, phases_[0], part); });
    AddLayers(context(), layers_.In(args), layers_.In(args, 1) - layers_.In(args), parts_ - 1,
              rows_ * product_.channels, Output(args));
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kDepth = 2 * kPoints;

  void Run(const KernelArgs& args, const ConvPhase& phase, int part) const {
    float* dw = part == 0 ? Output(args) : layers_.In(args, part - 1);
    std::fill_n(dw, rows_ * product_.channels, 0.0F);
    const int64_t tiled_rows = std::max(rows_, pitch_);
    for (int64_t row = 0; row < tiled_rows; ++row)
      results_.In(args, part)[row] = dw + std::min(row, rows_ - 1) * product_.channels;
    const float** pixels = pixels_.In(args, part);
    std::array<const float*, kDepth> gradients{};
    GroupProduct product = product_;
    product.a = pixels;
    product.a_pitch = pitch_;
    product.b = gradients.data();
    product.c = results_.In(args, part);
    product.rows = rows_;
    product.epilogue.residual = dw;
    product.inputs_apart = true;
    const Range points = ShareOf(points_, parts_, part);
    Point point(phase.patches, points.begin);
    ForEachBlock(points, kDepth, [&](Range some) {
      for (int64_t i = 0; i < some.size; ++i, point.Advance(phase.patches)) {
        gradients[i] = Input(args, 1) + (some.begin + i) * product.channels;
        const float** taps = pixels + i * pitch_;
        FindTaps(phase.patches, Input(args, 0), point, phase.taps, zeros_.data(), taps, 1);
        std::fill(taps + taps_, taps + pitch_, taps[taps_ - 1]);
      }
      product.depth = some.size;
      FetchFrom(some.begin, kDepth, static_cast<double>(tiled_rows) / kDepth, Input(args, 0), Input(args, 1),
                product);
      code().gemm->multiply_groups(product);
    });
  }

  int64_t rows_;
  int64_t pitch_;
  Scratch<const float*> pixels_;
  Scratch<float*> results_;
  Scratch<float> layers_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeGroupedConv(const ConvShape& shape, ConvPass pass, bool relu,
                                           const Context& context) {
  const bool gradient = pass == ConvPass::kGradInput;
  const bool depthwise = shape.groups == shape.input.channels && shape.groups == shape.out_channels;
  const int64_t group_channels = (gradient ? shape.input.channels : shape.out_channels) / shape.groups;
  // These kernels pack nothing, so a group's weights must stay in the cache as they lie.
  const int64_t weights = shape.input.y.taps * shape.input.x.taps * (shape.input.channels / shape.groups) *
                          (shape.out_channels / shape.groups);
  const bool whole_tiles =
      pass != ConvPass::kGradWeight || shape.input.channels / shape.groups % kGroupTileRows == 0;
  if (!depthwise &&
      (group_channels % context.code->lanes != 0 || !whole_tiles || weights > kPackedFloats / 4))
    return nullptr;
  if (pass == ConvPass::kGradWeight) return std::make_unique<GroupedWeightGradient>(shape, context);
  return std::make_unique<GroupedConv>(shape, gradient, relu, context);
}

}  // namespace sluice::cpu
