#include "kernels/cpu/gemm/packing.h"

#include "core/ops/ops.h"
#include "kernels/cpu/gemm/direct_conv.h"
#include "kernels/cpu/gemm/winograd_conv.h"

namespace sluice::cpu {
namespace {

// All that the packed weights depend on.
struct PackedForm {
  ConvShape least;  // The least image whose weights have the same form.
  ConvPass pass = ConvPass::kForward;
  Method method = Method::kDirect;
};

std::unique_ptr<PackingKernel> MakePacker(const PackedForm& form, const Context& context) {
  const ConvOptions options{.pairs = form.method >= Method::kPairs,
                            .narrow = form.method == Method::kNarrowPairs};
  return (form.method == Method::kWinograd ? MakeWinogradConv : MakeDirectConv)(form.least, form.pass,
                                                                                options, context);
}

class PackKernel final : public CpuKernel {
 public:
  PackKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        packer_(MakePacker(fields::Decoded<PackedForm>(spec.attrs.As<ops::PackAttrs>().form), context)) {
    Reserve<std::byte>(packer_->workspace_bytes());
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    packer_->Pack(args);
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<PackingKernel> packer_;
};

const KernelEntry kPackEntry(ops::kPack, Make<PackKernel>);

}  // namespace

Attrs PackingFor(const ConvShape& shape, ConvPass pass, Method method, const Context& context) {
  const auto least = [](const PatchAxis& axis) {
    return PatchAxis{.pixels = std::min(axis.pixels, axis.step),
                     .taps = axis.taps,
                     .step = axis.step,
                     .origin = axis.origin,
                     .tap_step = axis.tap_step};
  };
  const PackedForm form{
      {1, {least(shape.input.y), least(shape.input.x), shape.input.channels}, shape.out_channels},
      pass,
      method};
  return ops::PackAttrs{{MakePacker(form, context)->packed_floats()}, fields::Encoded(form)};
}

}  // namespace sluice::cpu
