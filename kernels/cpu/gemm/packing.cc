#include "kernels/cpu/gemm/packing.h"

#include "kernels/cpu/gemm/direct_conv.h"
#include "kernels/cpu/gemm/winograd_conv.h"

namespace sluice::cpu {
namespace {

// A kernel for the least image whose weights have the same form.
std::unique_ptr<PackingKernel> MakePacker(const Attrs& attrs, const Context& context) {
  const auto axis = [&](size_t i) {
    return PatchAxis{.pixels = attrs.Ints("phases")[i],
                     .taps = attrs.Ints("taps")[i],
                     .step = attrs.Ints("strides")[i],
                     .origin = -attrs.Ints("pads")[i],
                     .tap_step = attrs.Ints("dilations")[i]};
  };
  const ConvShape shape{1, {axis(0), axis(1), attrs.Int("channels")}, attrs.Int("out_channels")};
  const auto make = attrs.Int("winograd") != 0 ? MakeWinogradConv : MakeDirectConv;
  return make(shape, attrs.Int("transposed") != 0 ? ConvPass::kGradInput : ConvPass::kForward, {}, context);
}

class PackKernel final : public CpuKernel {
 public:
  PackKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context), packer_(MakePacker(spec.attrs, context)) {
    Reserve<std::byte>(packer_->workspace_bytes());
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    packer_->Pack(args);
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<PackingKernel> packer_;
};

}  // namespace

Attrs PackAttrs(const ConvShape& shape, ConvPass pass, bool winograd, const Context& context) {
  const PatchAxis& y = shape.input.y;
  const PatchAxis& x = shape.input.x;
  const Attrs attrs{{"winograd", int64_t{winograd}},
                    {"transposed", int64_t{pass == ConvPass::kGradInput}},
                    {"channels", shape.input.channels},
                    {"out_channels", shape.out_channels},
                    {"taps", Shape{y.taps, x.taps}},
                    {"strides", Shape{y.step, x.step}},
                    {"pads", Shape{-y.origin, -x.origin}},
                    {"dilations", Shape{y.tap_step, x.tap_step}},
                    {"phases", Shape{std::min(y.pixels, y.step), std::min(x.pixels, x.step)}}};
  return attrs.With("shape", Shape{MakePacker(attrs, context)->packed_floats()});
}

std::unique_ptr<CpuKernel> MakePack(const KernelSpec& spec, const Context& context) {
  return std::make_unique<PackKernel>(spec, context);
}

}  // namespace sluice::cpu
