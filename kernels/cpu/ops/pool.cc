#include "kernels/shared/pool.h"
#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/runtime/widening.h"

namespace sluice::cpu {
namespace {

class PoolKernel final : public CpuKernel {
 public:
  PoolKernel(const KernelSpec& spec, const Context& context, bool gradient)
      : CpuKernel(context), loops_(LoopsFor(spec, *context.code->pool)), gradient_(gradient) {
    const Shape& x = (gradient ? spec.outputs : spec.inputs)[0].shape;
    windows_ = {PoolAxisOf<PatchAxis>(spec, 0), PoolAxisOf<PatchAxis>(spec, 1), x[1]};
    // The first window begins in the padding.
    for (PatchAxis* axis : {&windows_.y, &windows_.x}) axis->origin = -axis->origin;
    rows_ = x[0] * spec.outputs[0].shape[2];
    parts_ = context.PartsFor(ElementCount(x));
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(parts_, [&](int part) {
      const Range rows = ShareOf(rows_, parts_, part);
      for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
        if (gradient_) {
          loops_.max_grad(windows_, row, Input(args, 0), Input<uint8_t>(args, 1), Output(args));
        } else {
          loops_.max(windows_, row, Input(args, 0), Output(args), Output<uint8_t>(args, 1));
        }
      }
    });
    return absl::OkStatus();
  }

 private:
  const PoolLoops& loops_;
  bool gradient_;
  Patches windows_;
  int64_t rows_ = 0;
  int parts_ = 1;
};

std::unique_ptr<CpuKernel> MakeMaxPool(const KernelSpec& spec, const Context& context) {
  return std::make_unique<PoolKernel>(spec, context, false);
}

std::unique_ptr<CpuKernel> MakeMaxPoolGrad(const KernelSpec& spec, const Context& context) {
  return std::make_unique<PoolKernel>(spec, context, true);
}

const KernelEntry kMaxPoolEntry(ops::kMaxPool, WideningTheRest<MakeMaxPool>);
const KernelEntry kMaxPoolGradEntry(ops::kMaxPoolGrad, WideningTheRest<MakeMaxPoolGrad>);

}  // namespace

}  // namespace sluice::cpu
