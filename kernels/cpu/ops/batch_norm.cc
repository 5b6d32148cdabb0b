#include <numeric>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/streaming.h"
#include "kernels/cpu/runtime/widening.h"
#include "kernels/shared/norm_math.h"

namespace sluice::cpu {
namespace {

// What the four kernels share: the groups, and the lines that their elements form.
//
// The vector loops see lines of `width` values, which hold several whole rows of channels where those are
// short or ragged. Per-channel arrays are repeated to that width.
class BatchKernel : public StreamingKernel {
 public:
  int64_t unit() const override { return std::max<int64_t>(channels_, 1); }

 protected:
  struct Group {
    Range elements;
    double count = 0;
  };

  BatchKernel(const KernelSpec& spec, const Context& context)
      : StreamingKernel(spec.inputs[0].size(), context),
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
      groups_.push_back({{begin, size}, static_cast<double>(spec.attrs.As<ops::BatchNormAttrs>().counts[g])});
      begin += size;
    }
  }

  const BatchNormLoops& loops() const { return loops_; }
  int64_t channels() const { return channels_; }
  int64_t width() const { return width_; }
  int64_t group_count() const { return static_cast<int64_t>(groups_.size()); }
  const Group& group(int64_t g) const { return groups_[g]; }

  ChannelStats StatsOf(const double* moments, int64_t g, int64_t channel) const {
    const double* sums = moments + 2 * g * channels_ + channel;
    return StatsFromMoments(sums[0], sums[channels_], groups_[g].count * static_cast<double>(per_sample_),
                            eps_);
  }

  // Fills `arrays` consecutive lines from the first row of each.
  void Repeat(float* lines, int64_t arrays) const {
    for (float* line = lines; line < lines + arrays * width_; line += width_) {
      for (int64_t i = channels_; i < width_; ++i) line[i] = line[i - channels_];
    }
  }
  void SetAffine(float* lines, int64_t channel, const CenteredAffine& affine) const {
    lines[channel] = affine.center;
    lines[width_ + channel] = affine.scale;
    lines[2 * width_ + channel] = affine.shift;
  }

  void ForEachGroup(Range piece, absl::FunctionRef<void(int64_t g, const Lines&)> run) const {
    for (int64_t g = 0; g < group_count(); ++g) {
      const Range own = groups_[g].elements;
      const Lines lines{std::max(own.begin, piece.begin),
                        std::min(own.begin + own.size, piece.begin + piece.size), width_};
      if (lines.begin < lines.end) run(g, lines);
    }
  }

 private:
  static constexpr int64_t kLine = 128;

  const BatchNormLoops& loops_;
  int64_t channels_;
  double eps_;
  int64_t per_sample_ = 0;
  int64_t width_ = 0;
  std::vector<Group> groups_;
};

// Each thread adds to two lines of totals for each group.
class SummingKernel : public BatchKernel {
 public:
  void BeginPart(const KernelArgs& args, int part) const override {
    std::fill_n(totals_.In(args, part), 2 * width() * group_count(), 0);
  }

  void Run(const KernelArgs& args, int part, Range piece) const override {
    ForEachGroup(piece, [&](int64_t g, const Lines& lines) {
      // From the end, which the kernel before left in the cache, to the start, where the next begins.
      const int64_t chunk = RoundUp(kChunk, 4 * width());
      for (int64_t i = CeilDiv(lines.end - lines.begin, chunk); i-- > 0;) {
        const int64_t begin = lines.begin + i * chunk;
        Add(args, g, {begin, std::min(begin + chunk, lines.end), width()},
            totals_.In(args, part) + 2 * width() * g);
      }
    });
  }

 protected:
  SummingKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context), totals_(Reserve<double>(2 * width() * group_count(), parts())) {}

  virtual void Add(const KernelArgs& args, int64_t g, const Lines& lines, double* totals) const = 0;

  // Sums a group's totals by channel. The two arrays are `width` apart.
  const double* Collect(const KernelArgs& args, int64_t g) const {
    double* sums = totals_.In(args) + 2 * width() * g;
    for (int part = 0; part < parts() && channels() > 0; ++part) {
      for (int64_t row = part == 0 ? channels() : 0; row < width(); row += channels()) {
        const double* from = totals_.In(args, part) + 2 * width() * g + row;
        for (int64_t c = 0; c < channels(); ++c) {
          sums[c] += from[c];
          sums[width() + c] += from[width() + c];
        }
      }
    }
    return sums;
  }

 private:
  static constexpr int64_t kChunk = 1 << 16;

  Scratch<double> totals_;
};

class MomentsKernel final : public SummingKernel {
 public:
  MomentsKernel(const KernelSpec& spec, const Context& context) : SummingKernel(spec, context) {}

  void End(const KernelArgs& args) const override {
    for (int64_t g = 0; g < group_count(); ++g) {
      const double* sums = Collect(args, g);
      double* moments = Output<double>(args) + 2 * g * channels();
      std::copy_n(sums, channels(), moments);
      std::copy_n(sums + width(), channels(), moments + channels());
    }
  }

 private:
  void Add(const KernelArgs& args, int64_t /*g*/, const Lines& lines, double* totals) const override {
    loops().moments(lines, Input(args, 0), totals);
  }
};

class NormalizeKernel final : public BatchKernel {
 public:
  NormalizeKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context),
        relu_(spec.attrs.As<ops::BatchNormAttrs>().relu),
        total_(static_cast<double>(spec.attrs.As<ops::BatchNormAttrs>().total)),
        variance_total_(static_cast<double>(spec.attrs.As<ops::BatchNormAttrs>().variance_total)),
        affine_(Reserve<float>(3 * width() * group_count())) {}

  void Begin(const KernelArgs& args) const override {
    const float* gamma = Input(args, 2);
    const float* beta = Input(args, 3);
    float* mean_share = Output(args, 1);
    float* variance_share = Output(args, 2);
    std::fill_n(mean_share, channels(), 0);
    std::fill_n(variance_share, channels(), 0);
    for (int64_t g = 0; g < group_count(); ++g) {
      for (int64_t c = 0; c < channels(); ++c) {
        const ChannelStats stats = StatsOf(Input<double>(args, 1), g, c);
        SetAffine(AffineOf(args, g), c, Normalizer(stats, gamma[c], beta[c]));
        mean_share[c] += static_cast<float>(MeanShare(stats, group(g).count, total_));
        variance_share[c] += static_cast<float>(VarianceShare(stats, group(g).count, variance_total_));
      }
      Repeat(AffineOf(args, g), 3);
    }
  }

  void Run(const KernelArgs& args, int /*part*/, Range piece) const override {
    ForEachGroup(piece, [&](int64_t g, const Lines& lines) {
      loops().normalize(lines, Input(args, 0), AffineOf(args, g), Input(args, 4), relu_, Output(args));
    });
  }

 private:
  float* AffineOf(const KernelArgs& args, int64_t g) const { return affine_.In(args) + 3 * width() * g; }

  bool relu_;
  double total_;
  double variance_total_;
  Scratch<float> affine_;
};

class GradSumsKernel final : public SummingKernel {
 public:
  GradSumsKernel(const KernelSpec& spec, const Context& context)
      : SummingKernel(spec, context), xhat_(Reserve<float>(3 * width() * group_count())) {}

  void Begin(const KernelArgs& args) const override {
    for (int64_t g = 0; g < group_count(); ++g) {
      for (int64_t c = 0; c < channels(); ++c)
        SetAffine(XhatOf(args, g), c, Normalizer(StatsOf(Input<double>(args, 2), g, c), 1, 0));
      Repeat(XhatOf(args, g), 1);
    }
  }

  void End(const KernelArgs& args) const override {
    float* dgamma = Output(args, 1);
    float* dbeta = Output(args, 2);
    std::fill_n(dgamma, channels(), 0);
    std::fill_n(dbeta, channels(), 0);
    for (int64_t g = 0; g < group_count(); ++g) {
      const double* totals = Collect(args, g);
      const float* xhat = XhatOf(args, g);
      float* sums = Output(args) + 2 * g * channels();
      for (int64_t c = 0; c < channels(); ++c) {
        const double with_xhat = totals[width() + c] * xhat[width() + c] + totals[c] * xhat[2 * width() + c];
        sums[c] = static_cast<float>(totals[c]);
        sums[channels() + c] = group(g).elements.size > 0 ? static_cast<float>(with_xhat) : 0;
        dbeta[c] += sums[c];
        dgamma[c] += sums[channels() + c];
      }
    }
  }

 private:
  float* XhatOf(const KernelArgs& args, int64_t g) const { return xhat_.In(args) + 3 * width() * g; }

  void Add(const KernelArgs& args, int64_t g, const Lines& lines, double* totals) const override {
    loops().grad_sums(lines, {Input(args, 0), Input(args, 4), Input(args, 3), Output(args, 3)},
                      Input(args, 1), XhatOf(args, g), totals);
  }

  Scratch<float> xhat_;
};

class GradInputKernel final : public BatchKernel {
 public:
  GradInputKernel(const KernelSpec& spec, const Context& context)
      : BatchKernel(spec, context), factors_(Reserve<float>(4 * width() * group_count())) {}

  void Begin(const KernelArgs& args) const override {
    const float* gamma = Input(args, 3);
    for (int64_t g = 0; g < group_count(); ++g) {
      const float* sums = Input(args, 4) + 2 * g * channels();
      float* factors = FactorsOf(args, g);
      for (int64_t c = 0; c < channels(); ++c) {
        const InputGradient gradient =
            InputGradientOf(StatsOf(Input<double>(args, 2), g, c), gamma[c], sums[c], sums[channels() + c]);
        SetAffine(factors, c, gradient.of_x);
        factors[3 * width() + c] = gradient.dz_scale;
      }
      Repeat(factors, 4);
    }
  }

  void Run(const KernelArgs& args, int /*part*/, Range piece) const override {
    ForEachGroup(piece, [&](int64_t g, const Lines& lines) {
      loops().grad_input(lines, Input(args, 0), Input(args, 1), FactorsOf(args, g), Output(args));
    });
  }

 private:
  float* FactorsOf(const KernelArgs& args, int64_t g) const { return factors_.In(args) + 4 * width() * g; }

  Scratch<float> factors_;
};

const KernelEntry kBatchMomentsEntry(ops::kBatchMoments, WideningTheRest<Make<MomentsKernel>>);
const KernelEntry kBatchNormEntry(ops::kBatchNorm, WideningTheRest<Make<NormalizeKernel>>);
const KernelEntry kBatchNormGradSumsEntry(ops::kBatchNormGradSums, WideningTheRest<Make<GradSumsKernel>>);
const KernelEntry kBatchNormGradInputEntry(ops::kBatchNormGradInput, WideningTheRest<Make<GradInputKernel>>);

}  // namespace

}  // namespace sluice::cpu
