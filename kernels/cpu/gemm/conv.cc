// Chooses how each convolution and matrix product is computed.
#include <cstring>

#include "core/ops/ops.h"
#include "kernels/cpu/gemm/depthwise_conv.h"
#include "kernels/cpu/gemm/direct_conv.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/onednn.h"
#include "kernels/cpu/gemm/packing.h"
#include "kernels/cpu/gemm/winograd_conv.h"
#include "kernels/cpu/runtime/widening.h"

namespace sluice::cpu {
namespace {

class ZeroKernel final : public CpuKernel {
 public:
  ZeroKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context), bytes_(spec.outputs[0].bytes()) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    if (bytes_ > 0) std::memset(args.outputs[0], 0, bytes_);
    return absl::OkStatus();
  }

 private:
  int64_t bytes_;
};

// A spec as one pass of a convolution.
struct Product {
  ConvShape shape;
  ConvPass pass = ConvPass::kForward;
  bool transposed_dy = false;
};

Product ConvProduct(const Attrs& attrs, const Shape& x, const Shape& w, const Shape& y, ConvPass pass) {
  const auto axis = [&](size_t i) {
    return PatchAxis{.pixels = x[2 + i],
                     .points = y[2 + i],
                     .taps = w[2 + i],
                     .step = attrs.Ints("strides")[i],
                     .origin = -attrs.Ints("pads")[i],
                     .tap_step = attrs.Ints("dilations")[i]};
  };
  return {{x[0], {axis(0), axis(1), x[1]}, y[1], attrs.Int("groups")}, pass};
}

// Each way to transpose is one pass of a convolution whose images are single pixels.
Product MatrixProduct(const Attrs& attrs, const Shape& a, int64_t columns) {
  const bool transpose_b = attrs.Int("transpose_b") != 0;
  const ConvShape forward{a[0], {.channels = a[1]}, columns};
  if (attrs.Int("transpose_a") != 0) return {forward, ConvPass::kGradWeight, transpose_b};
  if (transpose_b) return {{a[0], {.channels = columns}, a[1]}, ConvPass::kGradInput};
  return {forward, ConvPass::kForward};
}

// Nothing for other ops, and for batches of matrices.
std::optional<Product> ProductOf(const KernelSpec& spec) {
  if (spec.inputs.size() < 2) return std::nullopt;
  const Attrs& attrs = spec.attrs;
  const Shape& a = spec.inputs[0].shape;
  const Shape& b = attrs.Has("weight_shape") ? attrs.Ints("weight_shape") : spec.inputs[1].shape;
  const Shape& result = spec.outputs[0].shape;
  if (spec.op == ops::kConv.name) return ConvProduct(attrs, a, b, result, ConvPass::kForward);
  if (spec.op == ops::kConvGradInput.name) return ConvProduct(attrs, result, b, a, ConvPass::kGradInput);
  if (spec.op == ops::kConvGradWeight.name) return ConvProduct(attrs, a, result, b, ConvPass::kGradWeight);
  if (spec.op == ops::kMatMul.name && a.size() == 2) return MatrixProduct(attrs, a, result[1]);
  return std::nullopt;
}

std::unique_ptr<CpuKernel> MakeF32Product(const KernelSpec& spec, const Context& context) {
  const std::optional<Product> product = ProductOf(spec);
  if (!product) return MakeGroupedMatMul(spec, context);
  const auto& [shape, pass, transposed_dy] = *product;
  const ConvOptions options{
      .packed = spec.attrs.Has("weight_shape"), .relu = HasRelu(spec), .transposed_dy = transposed_dy};
  if (shape.groups > 1) {
    if (pass == ConvPass::kForward && shape.groups == shape.input.channels &&
        shape.groups == shape.out_channels)
      return MakeDepthwiseConv(shape, options.relu, context);
    return WithEpilogue(MakeOneDnnConv(spec, shape, pass, context), spec, context);
  }
  const bool winograd = WinogradPays(shape, options.packed, context);
  if (pass != ConvPass::kGradWeight)
    return (winograd ? MakeWinogradConv : MakeDirectConv)(shape, pass, options, context);
  if (winograd) return MakeWinogradWeightGradient(shape, context);
  return WithEpilogue(MakeDirectWeightGradient(shape, options, context), spec, context);
}

// Null where our kernels do not take the product. They leave it to oneDNN on a CPU with AMX.
std::unique_ptr<CpuKernel> MakePairedProduct(const KernelSpec& spec, const Context& context) {
  const std::optional<Product> product = ProductOf(spec);
  if (!product || spec.inputs[0].dtype != DType::kBF16 || ProductSpeedup(DType::kBF16, context) > 2)
    return nullptr;
  const auto& [shape, pass, transposed_dy] = *product;
  const ConvOptions options{
      .transposed_dy = transposed_dy, .pairs = true, .narrow = spec.outputs[0].dtype == DType::kBF16};
  if (!MultipliesPairs(shape, pass, options, context)) return nullptr;
  if (pass == ConvPass::kGradWeight) return MakeDirectWeightGradient(shape, options, context);
  return MakeDirectConv(shape, pass, options, context);
}

}  // namespace

std::optional<Attrs> WeightPacking(const KernelSpec& spec, const Context& context) {
  const std::optional<Product> product = ProductOf(spec);
  if (!product || product->pass == ConvPass::kGradWeight || product->shape.groups > 1 ||
      spec.inputs[0].dtype != DType::kF32 || spec.inputs[0].size() == 0 || spec.outputs[0].size() == 0) {
    return std::nullopt;
  }
  return PackAttrs(product->shape, product->pass, WinogradPays(product->shape, true, context), context);
}

std::unique_ptr<CpuKernel> MakeProduct(const KernelSpec& spec, const Context& context) {
  // A sum with no terms is zero.
  if (spec.inputs[0].size() == 0 || spec.inputs[1].size() == 0 || spec.outputs[0].size() == 0)
    return WithEpilogue(std::make_unique<ZeroKernel>(spec, context), spec, context);
  std::unique_ptr<CpuKernel> native = MakePairedProduct(spec, context);
  if (!native && ProductSpeedup(spec.inputs[0].dtype, context) > 1) {
    const std::optional<Product> product = ProductOf(spec);
    native = spec.op == ops::kMatMul.name ? MakeOneDnnMatMul(spec, context)
                                          : MakeOneDnnConv(spec, product->shape, product->pass, context);
  }
  return native ? std::move(native) : Widening(MakeF32Product, spec, context);
}

}  // namespace sluice::cpu
