#include "kernels/shared/pool.h"
#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/runtime/widening.h"

namespace sluice::cpu {
namespace {

class PoolKernel final : public CpuKernel {
 public:
  PoolKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        loops_(LoopsFor(spec, *context.code->pool)),
        gradient_(spec.op == &ops::kMaxPoolGrad) {
    const Shape& x = (gradient_ ? spec.outputs : spec.inputs)[0].shape;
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

const KernelEntry kMaxPoolEntry(ops::kMaxPool, WideningTheRest<Make<PoolKernel>>);
const KernelEntry kMaxPoolGradEntry(ops::kMaxPoolGrad, WideningTheRest<Make<PoolKernel>>);

}  // namespace

}  // namespace sluice::cpu
