#include "kernels/cpu/runtime/widening.h"

#include <vector>

#include "core/base/status.h"
#include "kernels/cpu/vector/element_loops.h"

namespace sluice::cpu {
namespace {

bool IsNarrow(const TensorType& type) { return SizeOf(type.dtype) == 2; }

class WideningKernel final : public CpuKernel {
 public:
  WideningKernel(std::optional<size_t> kept, KernelFactory* make, KernelSpec spec, const Context& context)
      : CpuKernel(context), inputs_(spec.inputs.size()), outputs_(spec.outputs.size()) {
    widened_ = StandIns(spec.inputs, code().elements->load, kept);
    narrowed_ = StandIns(spec.outputs, code().elements->store, std::nullopt);
    inner_ = make(spec, context);
    inner_workspace_ = Reserve<std::byte>(inner_->workspace_bytes());
  }

  absl::Status Prepare() override { return inner_->Prepare(); }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    std::ranges::copy(args.inputs, inputs_.begin());
    std::ranges::copy(args.outputs, outputs_.begin());
    for (const StandIn& each : widened_) {
      inputs_[each.operand] = each.floats.In(args);
      Convert(each, static_cast<const uint16_t*>(args.inputs[each.operand]), each.floats.In(args));
    }
    for (const StandIn& each : narrowed_) outputs_[each.operand] = each.floats.In(args);
    RETURN_IF_ERROR(inner_->Launch(stream, {inputs_, outputs_, inner_workspace_.In(args)}));
    for (const StandIn& each : narrowed_)
      Convert(each, each.floats.In(args), Output<uint16_t>(args, each.operand));
    return absl::OkStatus();
  }

 private:
  // The f32 copy of an operand.
  struct StandIn {
    size_t operand = 0;
    int64_t size = 0;
    ElementLoop convert = nullptr;
    Scratch<float> floats;
  };

  // Also makes the types f32.
  std::vector<StandIn> StandIns(std::vector<TensorType>& types, ElementLoop (*loop_for)(DType),
                                std::optional<size_t> kept) {
    std::vector<StandIn> stand_ins;
    for (size_t i = 0; i < types.size(); ++i) {
      if (!IsNarrow(types[i]) || kept == i) continue;
      stand_ins.push_back({i, types[i].size(), loop_for(types[i].dtype), Reserve<float>(types[i].size())});
      types[i].dtype = DType::kF32;
    }
    return stand_ins;
  }

  template <typename From, typename To>
  void Convert(const StandIn& each, const From* from, To* to) const {
    const int parts = context().PartsFor(each.size);
    context().Parallel(parts, [&](int part) {
      const Range share = ShareOf(each.size, parts, part);
      const From* first = from + share.begin;
      each.convert(to + share.begin, first, first, first, share.size);
    });
  }

  std::vector<void*> inputs_;  // Those of the inner kernel, kept so that a launch allocates nothing.
  std::vector<void*> outputs_;
  std::vector<StandIn> widened_;
  std::vector<StandIn> narrowed_;
  std::unique_ptr<CpuKernel> inner_;
  Scratch<std::byte> inner_workspace_;
};

}  // namespace

std::unique_ptr<CpuKernel> Widening(KernelFactory* make, const KernelSpec& spec, const Context& context,
                                    std::optional<size_t> kept) {
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    if (IsNarrow(spec.inputs[i]) && kept != i)
      return std::make_unique<WideningKernel>(kept, make, spec, context);
  }
  return make(spec, context);
}

}  // namespace sluice::cpu
