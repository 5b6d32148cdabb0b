#include "kernels/cpu/gemm/epilogue.h"

#include "core/base/status.h"

namespace sluice::cpu {
namespace {

class SecondPass final : public CpuKernel {
 public:
  SecondPass(std::unique_ptr<CpuKernel> first, const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        first_(std::move(first)),
        relu_(HasRelu(spec)),
        channels_(spec.outputs[0].shape[1]),
        size_(spec.outputs[0].size()) {
    Reserve<std::byte>(first_->workspace_bytes());
    // The output may be the residual's memory, so then the sums wait elsewhere.
    if (spec.inputs.size() > 3) sums_ = Reserve<float>(size_);
  }

  absl::Status Prepare() override { return first_->Prepare(); }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    float* sums = Input(args, 3) == nullptr ? Output(args) : sums_.In(args);
    void* const outputs[] = {sums};
    RETURN_IF_ERROR(first_->Launch(stream, {args.inputs.first(2), outputs, args.workspace}));
    const int parts = context().PartsFor(size_);
    context().Parallel(parts, [&](int part) {
      const Range rows = ShareOf(size_ / channels_, parts, part);
      for (int64_t at = rows.begin * channels_; at < (rows.begin + rows.size) * channels_; at += channels_)
        code().gemm->finish(sums + at, EpilogueAt(args, relu_, 0, at), channels_, Output(args) + at);
    });
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<CpuKernel> first_;
  bool relu_;
  int64_t channels_;
  int64_t size_;
  Scratch<float> sums_;
};

}  // namespace

std::unique_ptr<CpuKernel> WithEpilogue(std::unique_ptr<CpuKernel> sums, const KernelSpec& spec,
                                        const Context& context) {
  if (spec.inputs.size() == 2 && !HasRelu(spec)) return sums;
  return std::make_unique<SecondPass>(std::move(sums), spec, context);
}

}  // namespace sluice::cpu
