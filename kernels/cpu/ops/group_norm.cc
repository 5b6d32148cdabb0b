// Group norm, with batch norm's loops. Threads share the samples, or if those are too few, the pixels of
// each.
#include <numeric>

#include "core/ops/norm.h"
#include "kernels/cpu/runtime/widening.h"
#include "kernels/shared/norm_math.h"

namespace sluice::cpu {
namespace {

class GroupNormKernel : public CpuKernel {
 public:
  GroupNormKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        loops_(LoopsFor(spec, *context.code->batch_norm)),
        attrs_(spec.attrs.As<ops::GroupNormAttrs>()),
        gradient_(spec.op == &ops::kGroupNormGrad),
        samples_(spec.inputs[0].shape[0]),
        channels_(spec.inputs[0].shape[1]),
        width_(channels_ / attrs_.groups),
        sample_size_(spec.inputs[0].size() / std::max<int64_t>(samples_, 1)),
        parts_(context.PartsFor(spec.inputs[0].size())),
        team_(samples_ < parts_ ? parts_ : 1),
        moments_(Reserve<double>(2 * channels_, parts_)),
        sums_(Reserve<double>(2 * channels_, parts_)),
        factors_(Reserve<float>(4 * channels_, parts_)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int teams = parts_ / team_;
    const auto run = [&](int part) {
      const Range own = ShareOf(samples_, teams, part);
      for (int64_t sample = own.begin; sample < own.begin + own.size; ++sample) {
        const Work work{
            args, sample, part, moments_.In(args, part), sums_.In(args, part), factors_.In(args, part)};
        Sum(work, moments_, [&](const Lines& lines, double* totals) {
          loops_.moments(lines, Input(args, gradient_ ? 1 : 0), totals);
        });
        gradient_ ? Differentiate(work) : Normalize(work);
      }
    };
    teams == 1 ? run(0) : context().Parallel(teams, run);
    return absl::OkStatus();
  }

 private:
  struct Work {
    const KernelArgs& args;
    int64_t sample;
    int part;
    double* moments;
    double* sums;
    float* factors;  // A CenteredAffine's three arrays, and the gradient's fourth.
  };

  void ForEachShare(const Work& work, absl::FunctionRef<void(const Lines&, int part)> visit) const {
    const auto run = [&](int member) {
      const Range pixels = ShareOf(sample_size_ / channels_, team_, member);
      const int64_t begin = work.sample * sample_size_ + pixels.begin * channels_;
      visit({begin, begin + pixels.size * channels_, channels_}, work.part + member);
    };
    team_ == 1 ? run(0) : context().Parallel(team_, run);
  }

  // Leaves two totals for each channel in the work's own part of `scratch`.
  void Sum(const Work& work, const Scratch<double>& scratch,
           absl::FunctionRef<void(const Lines&, double*)> add) const {
    ForEachShare(work, [&](const Lines& lines, int part) {
      std::fill_n(scratch.In(work.args, part), 2 * channels_, 0);
      add(lines, scratch.In(work.args, part));
    });
    double* totals = scratch.In(work.args, work.part);
    for (int member = 1; member < team_; ++member)
      std::transform(totals, totals + 2 * channels_, scratch.In(work.args, member), totals, std::plus());
  }

  // Calls `visit` with each group's first channel and statistics.
  void ForEachGroup(const Work& work, absl::FunctionRef<void(int64_t, const ChannelStats&)> visit) const {
    const auto total = [&](const double* first) { return std::accumulate(first, first + width_, 0.0); };
    const int64_t values = sample_size_ / attrs_.groups;
    for (int64_t first = 0; first < channels_; first += width_)
      visit(first, StatsFromMoments(total(work.moments + first), total(work.moments + channels_ + first),
                                    static_cast<double>(values), attrs_.eps));
  }

  void SetFactors(const Work& work, int64_t channel, const CenteredAffine& affine) const {
    work.factors[channel] = affine.center;
    work.factors[channels_ + channel] = affine.scale;
    work.factors[2 * channels_ + channel] = affine.shift;
  }

  void Normalize(const Work& work) const {
    ForEachGroup(work, [&](int64_t first, const ChannelStats& stats) {
      for (int64_t c = first; c < first + width_; ++c)
        SetFactors(work, c, Normalizer(stats, Input(work.args, 1)[c], Input(work.args, 2)[c]));
    });
    ForEachShare(work, [&](const Lines& lines, int /*part*/) {
      loops_.normalize(lines, Input(work.args, 0), work.factors, nullptr, /*relu=*/false, Output(work.args));
    });
  }

  void Differentiate(const Work& work) const {
    const KernelArgs& args = work.args;
    const float* gamma = Input(args, 2);
    float* dgamma = Output(args, 1) + work.sample * channels_;
    float* dbeta = Output(args, 2) + work.sample * channels_;
    ForEachGroup(work, [&](int64_t first, const ChannelStats& stats) {
      std::fill_n(work.factors + first, width_, Normalizer(stats, 1, 0).center);
    });
    Sum(work, sums_, [&](const Lines& lines, double* totals) {
      loops_.grad_sums(lines, {Input(args, 0)}, Input(args, 1), work.factors, totals);
    });
    ForEachGroup(work, [&](int64_t first, const ChannelStats& stats) {
      const CenteredAffine xhat = Normalizer(stats, 1, 0);
      double sum = 0;
      double with_xhat = 0;
      for (int64_t c = first; c < first + width_; ++c) {
        dbeta[c] = static_cast<float>(work.sums[c]);
        dgamma[c] = static_cast<float>(work.sums[channels_ + c] * xhat.scale + work.sums[c] * xhat.shift);
        sum += double{gamma[c]} * dbeta[c];
        with_xhat += double{gamma[c]} * dgamma[c];
      }
      const InputGradient gradient = InputGradientOf(stats, 1, sum, with_xhat);
      for (int64_t c = first; c < first + width_; ++c) {
        SetFactors(work, c, gradient.of_x);
        work.factors[3 * channels_ + c] = gradient.dz_scale * gamma[c];
      }
    });
    ForEachShare(work, [&](const Lines& lines, int /*part*/) {
      loops_.grad_input(lines, Input(args, 0), Input(args, 1), work.factors, Output(args));
    });
  }

  const BatchNormLoops& loops_;
  ops::GroupNormAttrs attrs_;
  bool gradient_;
  int64_t samples_;
  int64_t channels_;
  int64_t width_;  // Of a group.
  int64_t sample_size_;
  int parts_;
  int team_;  // The threads on one sample.
  Scratch<double> moments_;
  Scratch<double> sums_;
  Scratch<float> factors_;
};

// With fewer channels than a vector holds, the loops would be mostly idle.
std::unique_ptr<CpuKernel> MakeGroupNorm(const KernelSpec& spec, const Context& context) {
  constexpr int64_t kFewestChannels = 16;
  if (spec.inputs[0].shape[1] < kFewestChannels) return nullptr;
  return WideningTheRest<Make<GroupNormKernel>>(spec, context);
}

const KernelEntry kGroupNormEntry(ops::kGroupNorm, MakeGroupNorm);
const KernelEntry kGroupNormGradEntry(ops::kGroupNormGrad, MakeGroupNorm);

}  // namespace
}  // namespace sluice::cpu
