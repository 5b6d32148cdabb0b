// The class sums and their gradient. Each reads the logits from memory once.
#include <array>
#include <cmath>
#include <limits>

#include "core/ops/cross_entropy.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/cross_entropy_loops.h"

namespace sluice::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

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
      for (int64_t at = share.begin; at < share.begin + share.size; ++at) {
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
};

const KernelEntry kClassSumsEntry(ops::kClassSums, Make<SumsKernel>);
const KernelEntry kClassSumsGradEntry(ops::kClassSumsGrad, Make<GradientKernel>);

}  // namespace

}  // namespace sluice::cpu
