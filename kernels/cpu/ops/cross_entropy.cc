// The class sums and their gradient. Each reads the logits from memory once.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/ops/cross_entropy.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/cross_entropy_loops.h"

namespace sluice::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Rows up to so long, as in segmentation, would hardly fill a vector, so many share one run.
constexpr int64_t kShortRow = 32;

using Spare = std::array<float, kLogitsPerRun>;

// Some classes of one row.
struct Classes {
  Range elements;     // Of the logits.
  int64_t first = 0;  // The class of the first.

  bool Has(int64_t label) const { return label >= first && label < first + elements.size; }
  Classes Run(int64_t offset) const {
    return {{elements.begin + offset, std::min(kLogitsPerRun, elements.size - offset)}, first + offset};
  }
};

class PartKernel : public CpuKernel {
 public:
  PartKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        runs_(*code().elements, spec.inputs[0].dtype),
        rows_(spec.inputs[1].size()),
        classes_(spec.inputs[0].shape.back()),
        parts_(spec.attrs.As<ops::ClassSumsAttrs>().parts),
        start_(spec.attrs.As<ops::ClassSumsAttrs>().start) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) final {
    const int threads = context().PartsFor(rows_ * classes_);
    context().Parallel(threads, [&](int thread) {
      const Range share = ShareOf(rows_ * parts_, threads, thread);
      const int64_t end = share.begin + share.size;
      if (parts_ == 1 && classes_ > 0 && classes_ <= kShortRow) {
        const int64_t together = kLogitsPerRun / classes_;
        for (int64_t row = share.begin; row < end; row += together)
          ComputeShort(args, {row, std::min(together, end - row)}, classes_, start_);
        return;
      }
      for (int64_t at = share.begin; at < end; ++at) {
        const int64_t row = at / parts_;
        const Range part = ShareOf(classes_, parts_, at % parts_);
        Compute(args, at, {{row * classes_ + part.begin, part.size}, start_ + part.begin},
                Input<int64_t>(args, 1)[row]);
      }
    });
    return absl::OkStatus();
  }

 protected:
  const FloatRuns& runs() const { return runs_; }

 private:
  // `at` is the part's place in the small operands.
  virtual void Compute(const KernelArgs& args, int64_t at, const Classes& part, int64_t label) const = 0;
  // For whole rows, whose `classes` are those from `first` on.
  virtual void ComputeShort(const KernelArgs& args, Range rows, int64_t classes, int64_t first) const = 0;

  FloatRuns runs_;
  int64_t rows_;
  int64_t classes_;
  int64_t parts_;
  int64_t start_;
};

class SumsKernel final : public PartKernel {
 public:
  using PartKernel::PartKernel;

 private:
  void Compute(const KernelArgs& args, int64_t at, const Classes& part, int64_t label) const override {
    const CrossEntropyLoops& loops = *code().cross_entropy;
    Spare spare;
    float top = kLowest;
    double sum = 0;
    float picked = 0;
    int64_t best = part.first;
    for (int64_t done = 0; done < part.elements.size; done += kLogitsPerRun) {
      const Classes run = part.Run(done);
      const float* x = runs().Read(args.inputs[0], run.elements, spare.data());
      const float* end = x + run.elements.size;
      if (run.Has(label)) picked = x[label - run.first];
      if (const float greatest = loops.greatest(x, run.elements.size); greatest > top) {
        sum *= std::exp(top - greatest);
        top = greatest;
        best = run.first + (std::find(x, end, top) - x);
      }
      sum += loops.sum_exp(x, run.elements.size, top == kLowest ? 0 : top);
      // A NaN shows in the sum, so the loops need not look for one.
      if (!std::isnan(sum) || std::isnan(top)) continue;
      if (const float* nan = std::find_if(x, end, [](float value) { return std::isnan(value); });
          nan != end) {
        top = *nan;
        best = run.first + (nan - x);
      }
    }
    Output(args, 0)[at] = top;
    Output(args, 1)[at] = top == kLowest ? 0 : static_cast<float>(std::log(sum));
    Output(args, 2)[at] = picked;
    Output<int64_t>(args, 3)[at] = best;
  }

  void ComputeShort(const KernelArgs& args, Range rows, int64_t classes, int64_t first) const override {
    Spare spare;
    Spare shifted;
    const float* x = runs().Read(args.inputs[0], {rows.begin * classes, rows.size * classes}, spare.data());
    float* const tops = Output(args, 0) + rows.begin;
    for (int64_t row = 0; row < rows.size; ++row, x += classes) {
      const int64_t best = PlaceOfGreatest(x, classes);
      const int64_t label = Input<int64_t>(args, 1)[rows.begin + row];
      const float top = tops[row] = x[best];
      Output(args, 2)[rows.begin + row] = label >= first && label < first + classes ? x[label - first] : 0;
      Output<int64_t>(args, 3)[rows.begin + row] = first + best;
      for (int64_t i = 0; i < classes; ++i) shifted[row * classes + i] = x[i] - top;
    }
    code().cross_entropy->scaled_exp(shifted.data(), rows.size * classes, 0, 1, shifted.data());
    for (int64_t row = 0; row < rows.size; ++row) {
      const float* terms = shifted.data() + row * classes;
      Output(args, 1)[rows.begin + row] =
          tops[row] == kLowest ? 0 : std::log(std::reduce(terms, terms + classes));
    }
  }

  // With no branch that depends on the values, unless one is NaN.
  static int64_t PlaceOfGreatest(const float* x, int64_t count) {
    float top = kLowest;
    int any_nan = 0;
#pragma omp simd reduction(max : top) reduction(| : any_nan)
    for (int64_t i = 0; i < count; ++i) {
      top = std::max(top, x[i]);
      any_nan |= std::isnan(x[i]) ? 1 : 0;
    }
    if (any_nan != 0) return std::find_if(x, x + count, [](float value) { return std::isnan(value); }) - x;
    uint32_t places = 0;
    for (int64_t i = count; i-- > 0;) places = places << 1 | (x[i] >= top ? 1 : 0);
    return std::countr_zero(places);
  }
};

class GradientKernel final : public PartKernel {
 public:
  using PartKernel::PartKernel;

 private:
  void Compute(const KernelArgs& args, int64_t at, const Classes& part, int64_t label) const override {
    const float top = Input(args, 2)[at];
    const int64_t best = Input<int64_t>(args, 4)[at];
    const float dlog_sum = Input(args, 6)[at];
    const float scale = dlog_sum * std::exp(-Input(args, 3)[at]);
    Spare spare;
    for (int64_t done = 0; done < part.elements.size; done += kLogitsPerRun) {
      const Classes run = part.Run(done);
      runs().Write(args.outputs[0], run.elements, spare.data(), [&](float* dx) {
        if (dlog_sum == 0 || top == kLowest) {
          std::fill_n(dx, run.elements.size, 0);
        } else {
          const float* x = runs().Read(args.inputs[0], run.elements, spare.data());
          code().cross_entropy->scaled_exp(x, run.elements.size, top, scale, dx);
        }
        if (run.Has(best)) dx[best - run.first] += Input(args, 5)[at] - dlog_sum;
        if (run.Has(label)) dx[label - run.first] += Input(args, 7)[at];
      });
    }
  }

  void ComputeShort(const KernelArgs& args, Range rows, int64_t classes, int64_t first) const override {
    Spare spare;
    const Range elements{rows.begin * classes, rows.size * classes};
    runs().Write(args.outputs[0], elements, spare.data(), [&](float* dx) {
      const float* x = runs().Read(args.inputs[0], elements, spare.data());
      for (int64_t row = 0; row < rows.size; ++row) {
        const float top = Input(args, 2)[rows.begin + row];
        const float log_sum = Input(args, 3)[rows.begin + row];
        for (int64_t i = row * classes; i < (row + 1) * classes; ++i) dx[i] = x[i] - top - log_sum;
      }
      code().cross_entropy->scaled_exp(dx, elements.size, 0, 1, dx);
      for (int64_t at = rows.begin; at < rows.begin + rows.size; ++at, dx += classes) {
        const float dlog_sum = Input(args, 6)[at];
        for (int64_t i = 0; i < classes; ++i) dx[i] *= dlog_sum;
        if (dlog_sum == 0 || Input(args, 2)[at] == kLowest) std::fill_n(dx, classes, 0);
        const Classes row{{0, classes}, first};
        if (const int64_t best = Input<int64_t>(args, 4)[at]; row.Has(best))
          dx[best - first] += Input(args, 5)[at] - dlog_sum;
        if (const int64_t label = Input<int64_t>(args, 1)[at]; row.Has(label))
          dx[label - first] += Input(args, 7)[at];
      }
    });
  }
};

const KernelEntry kClassSumsEntry(ops::kClassSums, Make<SumsKernel>);
const KernelEntry kClassSumsGradEntry(ops::kClassSumsGrad, Make<GradientKernel>);

}  // namespace

}  // namespace sluice::cpu
