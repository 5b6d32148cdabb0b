// Chooses how each convolution and matrix product is computed.
#include "kernels/cpu/direct_conv.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/winograd_conv.h"

namespace sluice::cpu {
namespace {

std::unique_ptr<CpuKernel> Choose(const KernelSpec& spec, const TensorType& x, const TensorType& w,
                                  const TensorType& y, ConvPass pass, const Context& context) {
  const auto axis = [&](size_t i) {
    return PatchAxis{.pixels = x.shape[2 + i],
                     .points = y.shape[2 + i],
                     .taps = w.shape[2 + i],
                     .step = spec.attrs.Ints("strides")[i],
                     .origin = -spec.attrs.Ints("pads")[i],
                     .tap_step = spec.attrs.Ints("dilations")[i]};
  };
  const ConvShape shape{x.shape[0], {axis(0), axis(1), x.shape[1]}, y.shape[1], spec.attrs.Int("groups")};
  if (shape.groups > 1) return MakeOneDnnConv(shape, pass, context);
  if (WinogradPays(shape, context)) return MakeWinogradConv(shape, pass, context);
  return MakeDirectConv(shape, pass, context);
}

}  // namespace

std::unique_ptr<CpuKernel> MakeConv(const KernelSpec& spec, const Context& context) {
  return Choose(spec, spec.inputs[0], spec.inputs[1], spec.outputs[0], ConvPass::kForward, context);
}
std::unique_ptr<CpuKernel> MakeConvGradInput(const KernelSpec& spec, const Context& context) {
  return Choose(spec, spec.outputs[0], spec.inputs[1], spec.inputs[0], ConvPass::kGradInput, context);
}
std::unique_ptr<CpuKernel> MakeConvGradWeight(const KernelSpec& spec, const Context& context) {
  return Choose(spec, spec.inputs[0], spec.outputs[0], spec.inputs[1], ConvPass::kGradWeight, context);
}

// Each way to transpose is one pass of a convolution whose images are single pixels.
std::unique_ptr<CpuKernel> MakeMatMul(const KernelSpec& spec, const Context& context) {
  if (spec.inputs[0].rank() > 2) return MakeBatchedMatMul(spec, context);
  const bool transpose_b = spec.attrs.Int("transpose_b") != 0;
  const Shape& a = spec.inputs[0].shape;
  const int64_t columns = spec.outputs[0].shape[1];
  const ConvShape forward{a[0], {.channels = a[1]}, columns};
  if (spec.attrs.Int("transpose_a") != 0) return MakeDirectWeightGradient(forward, transpose_b, context);
  if (transpose_b) return MakeDirectConv({a[0], {.channels = columns}, a[1]}, ConvPass::kGradInput, context);
  return MakeDirectConv(forward, ConvPass::kForward, context);
}

}  // namespace sluice::cpu
