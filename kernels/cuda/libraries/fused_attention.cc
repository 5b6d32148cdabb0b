#include "kernels/cuda/libraries/fused_attention.h"

#include <glog/logging.h>

#include <map>

#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "kernels/cuda/libraries/attention_places.h"
#include "kernels/cuda/libraries/cudnn_descriptor.h"
#include "kernels/cuda/libraries/sdpa.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/tuning.h"
#include "kernels/cuda/target.h"

namespace sluice::cuda {
namespace {

// Empty if there is none.
std::string_view ObjectionToCudnn(const Preparation& preparation) {
  constexpr int kHopper = 90;
  constexpr int64_t kTile = 128;
  const KernelSpec spec = ops::Unstacked(preparation.spec);
  if (const std::string_view objection = ObjectionToFusing(spec); !objection.empty()) return objection;
  if (cudnnGetVersion() < 91002) return "cuDNN is older than 9.10.2";
  if (spec.inputs[0].shape[3] > 128 && preparation.architecture != kHopper)
    return "cuDNN takes a head size above 128 only on sm_90";
  if (spec.op != &ops::kAttentionGrad) return "";
  const int64_t queries = spec.inputs[0].shape[2];
  const int64_t keys = spec.inputs[1].shape[2];
  // The front end would copy one from pageable memory at each launch.
  if (cudnnGetVersion() <= 91500 && keys % kTile != 0)
    return "up to 9.15.0, cuDNN needs a mask for a ragged tile";
  // Its kernel then takes the zeros after the last key for keys, and exp(0 - log sum) overflows if all of a
  // row's scores are low. A causal mask hides those zeros only from the queries before them.
  const bool sees_past_keys = !spec.attrs.As<ops::AttentionAttrs>().causal || queries > keys;
  if (preparation.architecture == kHopper && keys % kTile == kTile / 2 && sees_past_keys)
    return "on sm_90, cuDNN's gradient may be NaN if the keys end in half a tile";
  if (queries == 1) return "cuDNN's gradient may be NaN for one query";
  if (spec.attrs.As<ops::Rounding>().repeatable && preparation.architecture > kHopper)
    return "after sm_90, cuDNN's gradient may not repeat its bits";
  return "";
}

// Where a launch finds each of cuDNN's operands.
class Wiring {
 public:
  explicit Wiring(const Preparation& preparation) {
    const AttentionPlaces places(preparation.spec);
    const KernelSpec& spec = places.spec();
    const auto& attrs = spec.attrs.As<ops::AttentionAttrs>();
    sdpa_ = {.bf16 = spec.inputs[0].dtype == DType::kBF16,
             .scale = static_cast<float>(attrs.scale),
             .causal = attrs.causal,
             .repeatable = attrs.rounding.repeatable,
             .architecture = preparation.architecture,
             .workspace_bytes = preparation.workspace_bytes};
    const size_t inputs = places.gradient() ? 6 : 3;
    for (size_t i = 0; i < inputs; ++i) Connect(spec.inputs[i], places.Input(i), &KernelArgs::inputs);
    for (size_t i = 0; i < spec.outputs.size(); ++i)
      Connect(spec.outputs[i], places.Output(i), &KernelArgs::outputs);
  }

  const Sdpa& sdpa() const { return sdpa_; }

  absl::Status Launch(const SdpaPlan& plan, CudaStream& stream, const KernelArgs& args) const {
    SdpaPlan::Addresses addresses;
    for (const auto& [list, place] : wires_)
      addresses.emplace(Sdpa::kQ + addresses.size(), Operand<char>(args.*list, place.number, place.offset));
    return plan.execute(stream.cudnn().get(), addresses, args.workspace);
  }

 private:
  using List = std::span<void* const> KernelArgs::*;

  // Sdpa numbers its operands as the op does its inputs and then its outputs.
  void Connect(const TensorType& type, const HeadsPlace& place, List list) {
    Sdpa::Form& form = sdpa_.operands[static_cast<Sdpa::Operand>(Sdpa::kQ + wires_.size())];
    form = {{type.shape.begin(), type.shape.end()}, {place.strides.begin(), place.strides.end()}};
    form.shape.resize(4, 1);
    form.strides.resize(4, 1);
    wires_.emplace_back(list, place);
  }

  Sdpa sdpa_;
  std::vector<std::pair<List, HeadsPlace>> wires_;
};

// A plan takes about a second to compile, so layers and micro-batches share one, though their specs differ.
absl::StatusOr<std::shared_ptr<const SdpaPlan>> SharedPlan(const Sdpa& sdpa, CudaStream& stream) {
  struct Shared : SdpaPlan {
    std::shared_ptr<cudnnContext> handle;  // So that no other gets its address.
  };
  thread_local std::map<std::pair<cudnnContext*, Sdpa>, std::weak_ptr<const SdpaPlan>> plans;
  RETURN_IF_ERROR(EnsureCudnn(stream));
  std::erase_if(plans, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const SdpaPlan>& known = plans[{stream.cudnn().get(), sdpa}];
  if (std::shared_ptr<const SdpaPlan> plan = known.lock()) return plan;
  ASSIGN_OR_RETURN(SdpaPlan built, BuildSdpaPlan(sdpa, stream.cudnn().get()));
  auto plan = std::make_shared<const Shared>(Shared{std::move(built), stream.cudnn()});
  known = plan;
  return plan;
}

absl::StatusOr<Launcher> PrepareCudnn(const Preparation& preparation) {
  const Wiring wiring(preparation);
  ASSIGN_OR_RETURN(const auto plan, SharedPlan(wiring.sdpa(), preparation.stream));
  Launcher launcher = [wiring, plan](CudaStream& stream, const KernelArgs& args) {
    return wiring.Launch(*plan, stream, args);
  };
  return FirstThatRuns(preparation, {{plan->name, [&] { return launcher; }}});
}

}  // namespace

absl::StatusOr<Launcher> PrepareFusedAttention(const Preparation& preparation) {
  if (const std::string_view objection = ObjectionToCudnn(preparation); !objection.empty()) {
    LogChoice(preparation.spec, absl::StrCat("takes our kernel: ", objection));
    return Launcher();
  }
  absl::StatusOr<Launcher> launcher = PrepareCudnn(preparation);
  if (IsFinal(launcher.status())) return launcher;
  LogChoice(preparation.spec, absl::StrCat("takes our kernel: ", launcher.status().message()));
  // The command shows no lower severity.
  LOG(ERROR) << "cuDNN does not run " << preparation.spec.op->name << " of "
             << ToString(preparation.spec.inputs[0])
             << ", so a slower kernel does: " << launcher.status().message();
  return Launcher();
}

}  // namespace sluice::cuda
