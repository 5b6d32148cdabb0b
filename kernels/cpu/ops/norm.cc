// Layer norm and RMS norm. Threads share the rows, and each row comes from memory once.
#include "core/ops/norm.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/norm_loops.h"

namespace sluice::cpu {
namespace {

class RowKernel : public CpuKernel {
 protected:
  RowKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        norm_{spec.inputs[0].shape.back(), static_cast<float>(spec.attrs.As<ops::RowNormAttrs>().eps),
              spec.attrs.As<ops::RowNormAttrs>().centered},
        rows_(spec.inputs[0].size() / std::max<int64_t>(norm_.width, 1)),
        parts_(context.PartsFor(spec.inputs[0].size())),
        runs_(*code().elements, spec.inputs[0].dtype) {}

  const RowNorm& norm() const { return norm_; }
  int parts() const { return parts_; }
  const FloatRuns& runs() const { return runs_; }
  Range RowsOf(int part) const { return ShareOf(rows_, parts_, part); }
  Range ElementsOf(int64_t row) const { return {row * norm_.width, norm_.width}; }

 private:
  RowNorm norm_;
  int64_t rows_;
  int parts_;
  FloatRuns runs_;
};

class NormKernel final : public RowKernel {
 public:
  NormKernel(const KernelSpec& spec, const Context& context)
      : RowKernel(spec, context), spare_(Reserve<float>(norm().width, parts())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(parts(), [&](int part) {
      float* spare = spare_.In(args, part);
      const Range rows = RowsOf(part);
      for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
        const float* x = runs().Read(args.inputs[0], ElementsOf(row), spare);
        runs().Write(args.outputs[0], ElementsOf(row), spare,
                     [&](float* y) { code().norm->normalize(norm(), x, Input(args, 1), Input(args, 2), y); });
      }
    });
    return absl::OkStatus();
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

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t width = norm().width;
    context().Parallel(parts(), [&](int part) {
      float* sums = sums_.In(args, part);
      double* totals = totals_.In(args, part);
      std::fill_n(totals, 2 * width, 0);
      const auto [begin, count] = RowsOf(part);
      for (int64_t done = 0; done < count; done += kRowsPerSum) {
        std::fill_n(sums, 2 * width, 0);
        for (int64_t i = done; i < std::min(done + kRowsPerSum, count); ++i)
          Differentiate(args, ElementsOf(begin + i), spare_.In(args, part), sums);
#pragma omp simd
        for (int64_t i = 0; i < 2 * width; ++i) totals[i] += sums[i];
      }
    });
    for (const int64_t which : {0, 1}) {
      for (int64_t i = 0; i < width; ++i) {
        double total = 0;
        for (int part = 0; part < parts(); ++part) total += totals_.In(args, part)[which * width + i];
        Output(args, 1 + which)[i] = static_cast<float>(total);
      }
    }
    return absl::OkStatus();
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
