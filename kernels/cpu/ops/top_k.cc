#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {
namespace {

template <typename Element>
class TopKKernel final : public CpuKernel {
 public:
  TopKKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        size_(spec.inputs[0].shape.back()),
        count_(spec.outputs[0].shape.back()),
        rows_(spec.inputs[0].size() / std::max<int64_t>(size_, 1)),
        parts_(static_cast<int>(std::clamp<int64_t>(rows_, 1, context.PartsFor(rows_ * size_)))),
        places_(Reserve<int64_t>(size_, parts_)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(parts_, [&](int part) {
      const Range rows = ShareOf(rows_, parts_, part);
      for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row)
        Rank(Input<Element>(args, 0) + row * size_, places_.In(args, part),
             Output<int64_t>(args) + row * count_);
    });
    return absl::OkStatus();
  }

 private:
  void Rank(const Element* x, int64_t* places, int64_t* best) const {
    const auto ranks_before = [x](int64_t a, int64_t b) {
      if (std::isnan(x[a]) != std::isnan(x[b])) return std::isnan(x[a]);
      return x[a] > x[b] || (!(x[a] < x[b]) && a < b);
    };
    std::iota(places, places + size_, 0);
    std::partial_sort_copy(places, places + size_, best, best + count_, ranks_before);
  }

  int64_t size_;
  int64_t count_;
  int64_t rows_;
  int parts_;
  Scratch<int64_t> places_;
};

const KernelEntry kTopKEntry(ops::kTopK, [](const KernelSpec& spec, const Context& context) {
  return (spec.inputs[0].dtype == DType::kF32 ? Make<TopKKernel<float>> : Make<TopKKernel<int64_t>>)(spec,
                                                                                                     context);
});

}  // namespace
}  // namespace sluice::cpu
