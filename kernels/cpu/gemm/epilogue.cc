#include "kernels/cpu/gemm/epilogue.h"

#include <array>

#include "core/base/status.h"
#include "kernels/shared/epilogue_alone.h"

namespace sluice::cpu {
namespace {

class SecondPass final : public CpuKernel {
 public:
  SecondPass(std::unique_ptr<CpuKernel> first, const KernelSpec& spec, const Context& context)
      : CpuKernel(context), first_(std::move(first)), second_(MakeKernel(EpilogueAlone(spec), context)) {
    Reserve<std::byte>(std::max(first_->workspace_bytes(), second_->workspace_bytes()));
    // The output may be the residual's memory, so then the sums wait elsewhere.
    if (spec.inputs.size() > 3) sums_ = Reserve<std::byte>(spec.outputs[0].bytes());
  }

  absl::Status Prepare() override { return first_->Prepare(); }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    std::array<void*, 3> terms{args.inputs.size() > 3 ? sums_.In(args) : args.outputs[0]};
    std::ranges::copy(args.inputs.subspan(2), terms.begin() + 1);
    RETURN_IF_ERROR(first_->Launch(stream, {args.inputs.first(2), {terms.data(), 1}, args.workspace}));
    return second_->Launch(stream, {{terms.data(), args.inputs.size() - 1}, args.outputs, args.workspace});
  }

 private:
  std::unique_ptr<CpuKernel> first_;
  std::unique_ptr<CpuKernel> second_;
  Scratch<std::byte> sums_;
};

}  // namespace

std::unique_ptr<CpuKernel> WithEpilogue(std::unique_ptr<CpuKernel> sums, const KernelSpec& spec,
                                        const Context& context) {
  if (sums == nullptr || (spec.inputs.size() == 2 && !HasRelu(spec))) return sums;
  return std::make_unique<SecondPass>(std::move(sums), spec, context);
}

}  // namespace sluice::cpu
