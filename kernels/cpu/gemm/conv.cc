// Chooses how each convolution and matrix product is computed.
#include <cstring>

#include "core/ops/ops.h"
#include "kernels/cpu/gemm/adding_product.h"
#include "kernels/cpu/gemm/direct_conv.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/few_rows.h"
#include "kernels/cpu/gemm/grouped_conv.h"
#include "kernels/cpu/gemm/grouped_matmul.h"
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

Product ConvProduct(const ops::ConvAttrs& attrs, const Shape& x, const Shape& w, const Shape& y,
                    ConvPass pass) {
  const auto axis = [&](size_t i) {
    return PatchAxis{.pixels = x[2 + i],
                     .points = y[2 + i],
                     .taps = w[2 + i],
                     .step = attrs.strides[i],
                     .origin = -attrs.pads[i],
                     .tap_step = attrs.dilations[i]};
  };
  return {{x[0], {axis(0), axis(1), x[1]}, y[1], attrs.groups}, pass};
}

// Each way to transpose is one pass of a convolution whose images are single pixels.
Product MatrixProduct(ops::Transposes transposes, const Shape& a, int64_t columns) {
  const ConvShape forward{a[0], {.channels = a[1]}, columns};
  if (transposes.a) return {forward, ConvPass::kGradWeight, transposes.b};
  if (transposes.b) return {{a[0], {.channels = columns}, a[1]}, ConvPass::kGradInput};
  return {forward, ConvPass::kForward};
}

// Nothing for other ops, and for batches of matrices.
std::optional<Product> ProductOf(const KernelSpec& spec) {
  const ops::Packing* packing = spec.attrs.Find<ops::Packing>();
  if (packing == nullptr) return std::nullopt;
  const Shape& a = spec.inputs[0].shape;
  const Shape b = packing->weight_shape.value_or(spec.inputs[1].shape);
  const Shape& result = spec.outputs[0].shape;
  if (spec.op == &ops::kMatMul) {
    if (a.size() != 2) return std::nullopt;
    return MatrixProduct(spec.attrs.As<ops::Transposes>(), a, result[1]);
  }
  const ops::ConvAttrs& attrs = spec.attrs.As<ops::ConvAttrs>();
  if (spec.op == &ops::kConv) return ConvProduct(attrs, a, b, result, ConvPass::kForward);
  if (spec.op == &ops::kConvGradInput) return ConvProduct(attrs, result, b, a, ConvPass::kGradInput);
  return ConvProduct(attrs, a, result, b, ConvPass::kGradWeight);
}

// The operand that MakeF32Product takes in 16 bits too.
std::optional<size_t> StoredOperand(const KernelSpec& spec) {
  if (spec.op != &ops::kMatMul || spec.inputs[0].rank() != 2 || spec.attrs.As<ops::Transposes>().a)
    return std::nullopt;
  return 1;
}

std::unique_ptr<CpuKernel> MakeF32Product(const KernelSpec& spec, const Context& context) {
  if (HasFewRows(spec)) return MakeFewRowsProduct(spec, context);
  const std::optional<Product> product = ProductOf(spec);
  if (!product) return MakeGroupedMatMul(spec, context);
  const auto& [shape, pass, transposed_dy] = *product;
  const ConvOptions options{.packed = spec.attrs.As<ops::Packing>().weight_shape.has_value(),
                            .relu = HasRelu(spec),
                            .transposed_dy = transposed_dy,
                            .weights = spec.inputs[1].dtype};
  if (shape.groups > 1) {
    if (std::unique_ptr<CpuKernel> own = MakeGroupedConv(shape, pass, options.relu, context)) return own;
    return WithEpilogue(MakeOneDnnConv(spec, shape, pass, context), spec, context);
  }
  const bool winograd = WinogradPays(shape, options.packed, context);
  if (pass != ConvPass::kGradWeight)
    return (winograd ? MakeWinogradConv : MakeDirectConv)(shape, pass, options, context);
  if (winograd) return MakeWinogradWeightGradient(shape, context);
  return WithEpilogue(MakeDirectWeightGradient(shape, options, context), spec, context);
}

// Nothing where our kernels do not take the product in bf16. They leave it to oneDNN on a CPU with AMX.
std::optional<ConvOptions> PairedOptions(const KernelSpec& spec, const Context& context) {
  const std::optional<Product> product = ProductOf(spec);
  if (!product || spec.inputs[0].dtype != DType::kBF16 || ProductSpeedup(DType::kBF16, context) > 2)
    return std::nullopt;
  const ConvOptions options{.packed = spec.attrs.As<ops::Packing>().weight_shape.has_value(),
                            .relu = HasRelu(spec),
                            .transposed_dy = product->transposed_dy,
                            .pairs = true,
                            .narrow = spec.outputs[0].dtype == DType::kBF16};
  return MultipliesPairs(product->shape, product->pass, options, context) ? std::optional(options)
                                                                          : std::nullopt;
}

std::unique_ptr<CpuKernel> MakePairedProduct(const KernelSpec& spec, const Context& context,
                                             bool adds = false) {
  std::optional<ConvOptions> options = PairedOptions(spec, context);
  if (!options) return nullptr;
  options->adds = adds;
  const Product product = *ProductOf(spec);
  if (product.pass != ConvPass::kGradWeight)
    return MakeDirectConv(product.shape, product.pass, *options, context);
  return WithEpilogue(MakeDirectWeightGradient(product.shape, *options, context), spec, context);
}

std::unique_ptr<CpuKernel> MakeProduct(const KernelSpec& spec, const Context& context) {
  // A sum with no terms is zero.
  if (spec.inputs[0].size() == 0 || spec.inputs[1].size() == 0 || spec.outputs[0].size() == 0)
    return WithEpilogue(std::make_unique<ZeroKernel>(spec, context), spec, context);
  const bool widens = HasFewRows(spec);
  std::unique_ptr<CpuKernel> native = widens ? nullptr : MakePairedProduct(spec, context);
  if (!native && !widens && ProductSpeedup(spec.inputs[0].dtype, context) > 1) {
    const std::optional<Product> product = ProductOf(spec);
    native =
        WithEpilogue(spec.op == &ops::kMatMul ? MakeOneDnnMatMul(spec, context)
                                              : MakeOneDnnConv(spec, product->shape, product->pass, context),
                     spec, context);
  }
  return native ? std::move(native) : Widening(MakeF32Product, spec, context, StoredOperand(spec));
}

std::unique_ptr<CpuKernel> MakeAddingF32Product(const KernelSpec& spec, const Context& context) {
  const Product product = MatrixProduct({.a = true}, spec.inputs[0].shape, spec.outputs[0].shape[1]);
  return MakeDirectWeightGradient(product.shape, {.adds = true}, context);
}

const KernelEntry kMatMulEntry(ops::kMatMul, MakeProduct);
const KernelEntry kConvEntry(ops::kConv, MakeProduct);
const KernelEntry kConvGradInputEntry(ops::kConvGradInput, MakeProduct);
const KernelEntry kConvGradWeightEntry(ops::kConvGradWeight, MakeProduct);
const KernelEntry kGroupedMatMulEntry(ops::kGroupedMatMul, MakeGroupedMatMul);

}  // namespace

std::unique_ptr<CpuKernel> MakeAddingProduct(const KernelSpec& spec, const Context& context) {
  std::unique_ptr<CpuKernel> native = MakePairedProduct(spec, context, /*adds=*/true);
  if (!native && ProductSpeedup(spec.inputs[0].dtype, context) > 1)
    native = MakeOneDnnMatMul(spec, context, /*adds=*/true);
  return native ? std::move(native) : Widening(MakeAddingF32Product, spec, context);
}

std::optional<Attrs> WeightPacking(const KernelSpec& spec, const Context& context) {
  const std::optional<Product> product = ProductOf(spec);
  if (!product || product->pass == ConvPass::kGradWeight || product->shape.groups > 1 || HasFewRows(spec) ||
      spec.inputs[0].size() == 0 || spec.outputs[0].size() == 0) {
    return std::nullopt;
  }
  if (const std::optional<ConvOptions> paired = PairedOptions(spec, context))
    return PackingFor(product->shape, product->pass, paired->narrow ? Method::kNarrowPairs : Method::kPairs,
                      context);
  if (spec.inputs[1].dtype != DType::kF32) return std::nullopt;
  return PackingFor(product->shape, product->pass,
                    WinogradPays(product->shape, true, context) ? Method::kWinograd : Method::kDirect,
                    context);
}

}  // namespace sluice::cpu
