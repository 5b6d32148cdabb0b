#include <numeric>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/runtime/widening.h"
#include "kernels/shared/norm_math.h"

namespace sluice::cpu {
namespace {

// What the four kernels share: the groups, and how their elements are divided among threads.
//
// The vector loops see lines of `width` values, which hold several whole rows of channels where those are
// short or ragged. Per-channel arrays are repeated to that width.
class BatchKernel : public CpuKernel {
 protected:
  struct Group {
    Range elements;
    double count = 0;
    int parts = 1;
  };

  BatchKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        loops_(LoopsFor(spec, *context.code->batch_norm)),
        channels_(spec.inputs[0].shape[1]),
        eps_(spec.attrs.As<ops::BatchNormAttrs>().eps) {
    const Shape& shape = spec.inputs[0].shape;
    per_sample_ = ElementCount(Shape(shape.begin() + 2, shape.end()));
    width_ = channels_ >= kLine ? channels_ : RoundUp(kLine, std::lcm(std::max<int64_t>(channels_, 1), 16));
    const std::vector<int64_t>& rows = spec.attrs.As<ops::BatchNormAttrs>().rows;
    int64_t begin = 0;
    for (size_t g = 0; g < rows.size(); ++g) {
      const int64_t size = rows[g] * per_sample_ * channels_;
      const int64_t count = spec.attrs.As<ops::BatchNormAttrs>().counts[g];
      groups_.push_back({{begin, size}, static_cast<double>(count), context.PartsFor(size)});
      most_parts_ = std::max(most_parts_, groups_.back().parts);
      begin += size;
    }
  }

  const BatchNormLoops& loops() const { return loops_; }
  int64_t channels() const { return channels_; }
  int64_t width() const { return width_; }
  int64_t group_count() const { return static_cast<int64_t>(groups_.size()); }
  const Group& group(int64_t g) const { return groups_[g]; }
  int most_parts() const { return most_parts_; }

  ChannelStats StatsOf(const double* moments, int64_t g, int64_t channel) const {
    const double* sums = moments + 2 * g * channels_ + channel;
    return StatsFromMoments(sums[0], sums[channels_], groups_[g].count * static_cast<double>(per_sample_),
                            eps_);
  }

  // Fills `arrays` consecutive lines from the first row of each.
  void Repeat(float* lines, int arrays) const {
    for (float* line = lines; line < lines + arrays * width_; line += width_) {
      for (int64_t i = channels_; i < width_; ++i) line[i] = line[i - channels_];
    }
  }
  void SetAffine(float* lines, int64_t channel, const CenteredAffine& affine) const {
    lines[channel] = affine.center;
    lines[width_ + channel] = affine.scale;
    lines[2 * width_ + channel] = affine.shift;
  }

  void ForEachShare(int64_t g, absl::FunctionRef<void(int, const Lines&)> run) const {
    const auto [elements, count, parts] = groups_[g];
    context().Parallel(parts, [&](int part) {
      const Range lines = ShareOf(CeilDiv(elements.size, width_), parts, part);
      const auto at = [&](int64_t line) { return elements.begin + std::min(line * width_, elements.size); };
      run(part, {at(lines.begin), at(lines.begin + lines.size), width_});
    });
  }

  // Runs a loop that adds to two lines of totals, and returns them summed by channel, `width` apart.
  const double* SumShares(const KernelArgs& args, const Scratch<double>& totals, int64_t g,
                          absl::FunctionRef<void(const Lines&, double*)> add) const {
    ForEachShare(g, [&](int part, const Lines& lines) {
      std::fill_n(totals.In(args, part), 2 * width_, 0);
      // From the end, which the kernel before left in the cache, to the start, where the next begins.
      const int64_t chunk = RoundUp(kChunk, 4 * width_);
      for (int64_t i = CeilDiv(lines.end - lines.begin, chunk); i-- > 0;) {
        const int64_t begin = lines.begin + i * chunk;
        add({begin, std::min(begin + chunk, lines.end), width_}, totals.In(args, part));
      }
    });
    double* sums = totals.In(args);
    for (int part = 0; part < groups_[g].parts && channels_ > 0; ++part) {
      for (int64_t row = part == 0 ? channels_ : 0; row < width_; row += channels_) {
        const double* from = totals.In(args, part) + row;
        for (int64_t c = 0; c < channels_; ++c) {
          sums[c] += from[c];
          sums[width_ + c] += from[width_ + c];
        }
      }
    }
    return sums;
  }

 private:
  static constexpr int64_t kLine = 128;
  static constexpr int64_t kChunk = 1 << 16;

  const BatchNormLoops& loops_;
  int64_t channels_;
  double eps_;
  int64_t per_sample_ = 0;
  int64_t width_ = 0;
  std::vector<Group> groups_;
  int most_parts_ = 1;
};

class MomentsKernel final : public BatchKernel {
 public:
  MomentsKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context), totals_(Reserve<double>(2 * width(), most_parts())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    for (int64_t g = 0; g < group_count(); ++g) {
      const double* sums = SumShares(args, totals_, g, [&](const Lines& lines, double* totals) {
        loops().moments(lines, Input(args, 0), totals);
      });
      double* moments = Output<double>(args) + 2 * g * channels();
      std::copy_n(sums, channels(), moments);
      std::copy_n(sums + width(), channels(), moments + channels());
    }
    return absl::OkStatus();
  }

 private:
  Scratch<double> totals_;
};

class NormalizeKernel final : public BatchKernel {
 public:
  NormalizeKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context),
        relu_(spec.attrs.As<ops::BatchNormAttrs>().relu),
        total_(static_cast<double>(spec.attrs.As<ops::BatchNormAttrs>().total)),
        variance_total_(static_cast<double>(spec.attrs.As<ops::BatchNormAttrs>().variance_total)),
        affine_(Reserve<float>(3 * width())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const float* gamma = Input(args, 2);
    const float* beta = Input(args, 3);
    float* mean_share = Output(args, 1);
    float* variance_share = Output(args, 2);
    float* affine = affine_.In(args);
    std::fill_n(mean_share, channels(), 0);
    std::fill_n(variance_share, channels(), 0);
    for (int64_t g = 0; g < group_count(); ++g) {
      for (int64_t c = 0; c < channels(); ++c) {
        const ChannelStats stats = StatsOf(Input<double>(args, 1), g, c);
        SetAffine(affine, c, Normalizer(stats, gamma[c], beta[c]));
        mean_share[c] += static_cast<float>(MeanShare(stats, group(g).count, total_));
        variance_share[c] += static_cast<float>(VarianceShare(stats, group(g).count, variance_total_));
      }
      Repeat(affine, 3);
      ForEachShare(g, [&](int /*part*/, const Lines& lines) {
        loops().normalize(lines, Input(args, 0), affine, Input(args, 4), relu_, Output(args));
      });
    }
    return absl::OkStatus();
  }

 private:
  bool relu_;
  double total_;
  double variance_total_;
  Scratch<float> affine_;
};

class GradSumsKernel final : public BatchKernel {
 public:
  GradSumsKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context),
        totals_(Reserve<double>(2 * width(), most_parts())),
        xhat_(Reserve<float>(3 * width())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    float* dgamma = Output(args, 1);
    float* dbeta = Output(args, 2);
    float* xhat = xhat_.In(args);
    std::fill_n(dgamma, channels(), 0);
    std::fill_n(dbeta, channels(), 0);
    for (int64_t g = 0; g < group_count(); ++g) {
      for (int64_t c = 0; c < channels(); ++c) {
        SetAffine(xhat, c, Normalizer(StatsOf(Input<double>(args, 2), g, c), 1, 0));
      }
      Repeat(xhat, 1);
      const double* totals = SumShares(args, totals_, g, [&](const Lines& lines, double* own) {
        loops().grad_sums(lines, {Input(args, 0), Input(args, 4), Input(args, 3), Output(args, 3)},
                          Input(args, 1), xhat, own);
      });
      float* sums = Output(args) + 2 * g * channels();
      for (int64_t c = 0; c < channels(); ++c) {
        const double with_xhat = totals[width() + c] * xhat[width() + c] + totals[c] * xhat[2 * width() + c];
        sums[c] = static_cast<float>(totals[c]);
        sums[channels() + c] = group(g).elements.size > 0 ? static_cast<float>(with_xhat) : 0;
        dbeta[c] += sums[c];
        dgamma[c] += sums[channels() + c];
      }
    }
    return absl::OkStatus();
  }

 private:
  Scratch<double> totals_;
  Scratch<float> xhat_;
};

class GradInputKernel final : public BatchKernel {
 public:
  GradInputKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context), factors_(Reserve<float>(4 * width())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const float* gamma = Input(args, 3);
    float* factors = factors_.In(args);
    for (int64_t g = 0; g < group_count(); ++g) {
      const float* sums = Input(args, 4) + 2 * g * channels();
      for (int64_t c = 0; c < channels(); ++c) {
        const InputGradient gradient =
            InputGradientOf(StatsOf(Input<double>(args, 2), g, c), gamma[c], sums[c], sums[channels() + c]);
        SetAffine(factors, c, gradient.of_x);
        factors[3 * width() + c] = gradient.dz_scale;
      }
      Repeat(factors, 4);
      ForEachShare(g, [&](int /*part*/, const Lines& lines) {
        loops().grad_input(lines, Input(args, 0), Input(args, 1), factors, Output(args));
      });
    }
    return absl::OkStatus();
  }

 private:
  Scratch<float> factors_;
};

const KernelEntry kBatchMomentsEntry(ops::kBatchMoments, WideningTheRest<Make<MomentsKernel>>);
const KernelEntry kBatchNormEntry(ops::kBatchNorm, WideningTheRest<Make<NormalizeKernel>>);
const KernelEntry kBatchNormGradSumsEntry(ops::kBatchNormGradSums, WideningTheRest<Make<GradSumsKernel>>);
const KernelEntry kBatchNormGradInputEntry(ops::kBatchNormGradInput, WideningTheRest<Make<GradInputKernel>>);

}  // namespace

}  // namespace sluice::cpu
