#include "kernels/cpu/gemm/few_rows.h"

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/epilogue.h"

namespace sluice::cpu {
namespace {

// Rows times the bytes of a weight. With more, the faster multiplication of panels repays their packing.
constexpr int64_t kFewRowBytes = 32;
// A thread's sums for so many columns stay in the cache, whatever the width.
constexpr int64_t kSummedColumns = 4096;

class FewRowsKernel final : public CpuKernel {
 public:
  FewRowsKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        transposed_(spec.attrs.As<ops::Transposes>().b),
        relu_(HasRelu(spec)),
        rows_(spec.inputs[0].shape[0]),
        depth_(spec.inputs[0].shape[1]),
        width_(spec.outputs[0].shape[1]),
        weight_bytes_(SizeOf(spec.inputs[1].dtype)),
        loops_(*code().gemm->weights(spec.inputs[1].dtype)),
        parts_(context.PartsFor(depth_ * width_ / 2)),
        // Threads share no cache line of the weights or of the result.
        unit_(transposed_ ? kLineFloats : kCacheLine / weight_bytes_),
        block_(EvenBlock(AlignedShare(width_, unit_, parts_, 0).size, kSummedColumns, unit_)),
        sums_(Reserve<float>(rows_ * SkewedStride(block_), parts_)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(parts_, [&](int part) {
      ForEachBlock(AlignedShare(width_, unit_, parts_, part), block_,
                   [&](Range columns) { Multiply(args, part, columns); });
    });
    return absl::OkStatus();
  }

 private:
  void Multiply(const KernelArgs& args, int part, Range columns) const {
    const FewRowsProduct product{
        .x = Input(args, 0),
        .w = Input<std::byte>(args, 1) + columns.begin * (transposed_ ? depth_ : 1) * weight_bytes_,
        .w_stride = transposed_ ? depth_ : width_,
        .sums = sums_.In(args, part),
        .sums_stride = SkewedStride(block_),
        .rows = rows_,
        .depth = depth_,
        .columns = columns.size};
    (transposed_ ? loops_.few_rows_transposed : loops_.few_rows)(product);
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t at = row * width_ + columns.begin;
      code().gemm->finish(product.sums + row * product.sums_stride,
                          EpilogueAt(args, relu_, columns.begin, at), columns.size, Output(args) + at);
    }
  }

  bool transposed_;
  bool relu_;
  int64_t rows_;
  int64_t depth_;
  int64_t width_;
  int64_t weight_bytes_;
  const WeightLoops& loops_;
  int parts_;
  int64_t unit_;
  int64_t block_;
  Scratch<float> sums_;
};

}  // namespace

bool HasFewRows(const KernelSpec& spec) {
  if (spec.op != &ops::kMatMul || spec.inputs[0].rank() != 2 || spec.attrs.As<ops::Transposes>().a ||
      spec.attrs.As<ops::Packing>().weight_shape) {
    return false;
  }
  const TensorType& weights = spec.inputs[1];
  // Short rows of weights would be mostly ends. Small weights in f32 cost little to keep packed.
  return spec.inputs[0].shape[0] * SizeOf(weights.dtype) <= kFewRowBytes &&
         weights.shape[1] >= 4 * kLineFloats &&
         (weights.dtype != DType::kF32 || weights.size() > kPackedFloats);
}

std::unique_ptr<CpuKernel> MakeFewRowsProduct(const KernelSpec& spec, const Context& context) {
  return std::make_unique<FewRowsKernel>(spec, context);
}

}  // namespace sluice::cpu
