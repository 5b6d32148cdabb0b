#include "kernels/cpu/gemm/depthwise_conv.h"

#include "kernels/cpu/gemm/epilogue.h"

namespace sluice::cpu {
namespace {

class DepthwiseConv final : public CpuKernel {
 public:
  DepthwiseConv(const ConvShape& shape, bool relu, const Context& context)
      : CpuKernel(context), windows_(shape.input), rows_(shape.batch * shape.input.y.points), relu_(relu) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t line = windows_.x.points * windows_.channels;
    const int parts = context().PartsFor(rows_ * line);
    context().Parallel(parts, [&](int part) {
      const Range rows = ShareOf(rows_, parts, part);
      for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
        code().gemm->depthwise(windows_, row, Input(args, 0), Input(args, 1),
                               EpilogueAt(args, relu_, 0, row * line), Output(args) + row * line);
      }
    });
    return absl::OkStatus();
  }

 private:
  Patches windows_;
  int64_t rows_;
  bool relu_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeDepthwiseConv(const ConvShape& shape, bool relu, const Context& context) {
  return std::make_unique<DepthwiseConv>(shape, relu, context);
}

}  // namespace sluice::cpu
