// Layer norm and RMS norm. Threads share the rows, and each row comes from memory once.
#include "core/ops/norm.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/streaming.h"
#include "kernels/cpu/vector/norm_loops.h"

namespace sluice::cpu {
namespace {

class RowKernel : public StreamingKernel {
 public:
  int64_t unit() const override { return std::max<int64_t>(norm_.width, 1); }

 protected:
  RowKernel(const KernelSpec& spec, const Context& context)
      : StreamingKernel(spec.inputs[0].size(), context),
        norm_{spec.inputs[0].shape.back(), static_cast<float>(spec.attrs.As<ops::RowNormAttrs>().eps),
              spec.attrs.As<ops::RowNormAttrs>().centered},
        runs_(*code().elements, spec.inputs[0].dtype) {}

  const RowNorm& norm() const { return norm_; }
  const FloatRuns& runs() const { return runs_; }

 private:
  RowNorm norm_;
  FloatRuns runs_;
};

class NormKernel final : public RowKernel {
 public:
  NormKernel(const KernelSpec& spec, const Context& context)
      : RowKernel(spec, context), spare_(Reserve<float>(norm().width, parts())) {}

  void Run(const KernelArgs& args, int part, Range piece) const override {
    float* spare = spare_.In(args, part);
    ForEachBlock(piece, unit(), [&](Range row) {
      const float* x = runs().Read(args.inputs[0], row, spare);
      runs().Write(args.outputs[0], row, spare,
                   [&](float* y) { code().norm->normalize(norm(), x, Input(args, 1), Input(args, 2), y); });
    });
  }

 private:
  Scratch<float> spare_;
};

class RowNormGradKernel final : public RowKernel {
 public:
  RowNormGradKernel(const KernelSpec& spec, const Context& context)
      : RowKernel(spec, context),
        spare_(Reserve<float>(2 * norm().width, parts())),
        sums_(Reserve<float>(2 * norm().width, parts())),
        totals_(Reserve<double>(2 * norm().width, parts())) {}

  void BeginPart(const KernelArgs& args, int part) const override {
    std::fill_n(totals_.In(args, part), 2 * norm().width, 0);
  }

  void Run(const KernelArgs& args, int part, Range piece) const override {
    const int64_t width = norm().width;
    float* sums = sums_.In(args, part);
    double* totals = totals_.In(args, part);
    ForEachBlock(piece, kRowsPerSum * unit(), [&](Range rows) {
      std::fill_n(sums, 2 * width, 0);
      ForEachBlock(rows, width, [&](Range row) { Differentiate(args, row, spare_.In(args, part), sums); });
#pragma omp simd
      for (int64_t i = 0; i < 2 * width; ++i) totals[i] += sums[i];
    });
  }

  void End(const KernelArgs& args) const override {
    const int64_t width = norm().width;
    for (const int64_t which : {0, 1}) {
      for (int64_t i = 0; i < width; ++i) {
        double total = 0;
        for (int part = 0; part < parts(); ++part) total += totals_.In(args, part)[which * width + i];
        Output(args, 1 + which)[i] = static_cast<float>(total);
      }
    }
  }

 private:
  // That are added in f32, before their sum goes into a total in f64.
  static constexpr int64_t kRowsPerSum = 64;

  void Differentiate(const KernelArgs& args, Range row, float* spare, float* sums) const {
    const float* dy = runs().Read(args.inputs[0], row, spare);
    const float* x = runs().Read(args.inputs[1], row, spare + row.size);
    runs().Write(args.outputs[0], row, spare,
                 [&](float* dx) { code().norm->gradient(norm(), dy, x, Input(args, 2), dx, sums); });
  }

  Scratch<float> spare_;
  Scratch<float> sums_;
  Scratch<double> totals_;
};

const KernelEntry kRowNormEntry(ops::kRowNorm, Make<NormKernel>);
const KernelEntry kRowNormGradEntry(ops::kRowNormGrad, Make<RowNormGradKernel>);

}  // namespace

}  // namespace sluice::cpu
