#include "kernels/cuda/libraries/fused_attention.h"

#include <glog/logging.h>

#include <map>

#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "kernels/cuda/attention_sizes.h"
#include "kernels/cuda/libraries/attention_places.h"
#include "kernels/cuda/libraries/cudnn_descriptor.h"
#include "kernels/cuda/libraries/sdpa.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/tuning.h"

namespace sluice::cuda {
namespace {

// Empty if there is none.
std::string_view ObjectionToCudnn(const Preparation& preparation) {
  const KernelSpec spec = ops::Unstacked(preparation.spec);
  if (const std::string_view objection = ObjectionOnGpu(spec, preparation.architecture); !objection.empty())
    return objection;
  if (cudnnGetVersion() < 91002) return "cuDNN is older than 9.10.2";
  // The front end would copy one from pageable memory at each launch.
  if (cudnnGetVersion() <= 91500 && FollowsGradient(spec) && spec.inputs[1].shape[2] % kCudnnTile != 0)
    return "up to 9.15.0, cuDNN needs a mask for a ragged tile";
  return "";
}

// A launch of cuDNN, with those of our kernels that it needs.
class FusedAttention {
 public:
  explicit FusedAttention(const Preparation& preparation)
      : places_(preparation.spec), parts_(FusedWorkspaceOf(places_.spec())) {
    const KernelSpec& spec = places_.spec();
    const auto& attrs = spec.attrs.As<ops::AttentionAttrs>();
    const AttentionBand band = BandOf(spec);
    sdpa_ = {.bf16 = spec.inputs[0].dtype == DType::kBF16,
             .scale = static_cast<float>(attrs.scale),
             .causal = band.causal,
             .window = band.window,
             .dropout = static_cast<float>(attrs.dropout),
             .repeatable = attrs.rounding.repeatable,
             .architecture = preparation.architecture,
             .workspace_bytes = parts_.cudnn.size};
    const auto next = [&] { return static_cast<Sdpa::Operand>(Sdpa::kQ + wires_.size()); };
    for (size_t i = 0; i < (places_.gradient() ? 6 : 3); ++i)
      Connect(next(), spec.inputs[i].shape, {&KernelArgs::inputs, places_.Input(i)});
    for (size_t i = 0; i < spec.outputs.size(); ++i)
      Connect(next(), spec.outputs[i].shape, {&KernelArgs::outputs, places_.Output(i)});

    const Shape& q = spec.inputs[0].shape;
    const Shape& k = spec.inputs[1].shape;
    ConnectPart(Sdpa::kSeed, {1}, parts_.seed);
    ConnectPart(Sdpa::kSeedOffset, {1}, {parts_.seed.begin + kWideBytes, parts_.seed.size});
    ConnectPart(Sdpa::kBias, {q[0], 1, q[2], k[2]}, parts_.bias);
    ConnectPart(Sdpa::kLogSums, {q[0], q[1], q[2]}, parts_.log_sums);
    ConnectPart(Sdpa::kK, k, parts_.keys);
    ConnectPart(Sdpa::kV, k, parts_.values);
  }

  const Sdpa& sdpa() const { return sdpa_; }

  absl::Status Run(const SdpaPlan& plan, CudaStream& stream, const KernelArgs& args) const {
    char* const workspace = static_cast<char*>(args.workspace);
    SdpaPlan::Addresses at;
    for (const auto& [operand, wire] : wires_)
      at[operand] =
          (wire.list ? Operand<char>(args.*wire.list, wire.place.number) : workspace) + wire.place.offset;
    const auto part = [&](const Range& range) -> void* {
      return range.size != 0 ? workspace + range.begin : nullptr;
    };
    const AttentionOperands operands = OperandsOf(places_, args);
    const AttentionBias bias{operands, part(parts_.bias), static_cast<uint8_t*>(part(parts_.blind)),
                             static_cast<float*>(part(parts_.log_sums))};
    const int64_t row_blocks =
        BlocksFor(operands.geometry.samples * operands.geometry.queries * kWarpThreads);

    if (parts_.seed.size != 0) {
      const SeedAttention seeding{operands, static_cast<uint64_t*>(at[Sdpa::kSeed]),
                                  static_cast<uint64_t*>(at[Sdpa::kSeedOffset])};
      RETURN_IF_ERROR(Launch(seeding, 1, stream));
    }
    if (parts_.keys.size != 0) {
      const CopySeenKeys copying{operands, at[Sdpa::kK], at[Sdpa::kV]};
      RETURN_IF_ERROR(Launch(copying, BlocksFor(parts_.keys.size, kWideBytes), stream));
    }
    if (bias.bias != nullptr) RETURN_IF_ERROR(Launch(WriteAttentionBias{bias}, row_blocks, stream));
    RETURN_IF_ERROR(plan.execute(stream.cudnn().get(), at, part(parts_.cudnn)));
    return bias.blind != nullptr ? Launch(ClearBlindQueries{bias}, row_blocks, stream) : absl::OkStatus();
  }

 private:
  struct Wire {
    std::span<void* const> KernelArgs::* list;  // Null for the workspace.
    HeadsPlace place;
  };

  void Connect(Sdpa::Operand operand, const Shape& shape, const Wire& wire) {
    Sdpa::Form& form = sdpa_.operands[operand];
    form = {{shape.begin(), shape.end()}, {wire.place.strides.begin(), wire.place.strides.end()}};
    form.shape.resize(4, 1);
    form.strides.resize(4, 1);
    wires_[operand] = wire;
  }

  // A row-major part of the workspace, unless it is empty. It may take the place of one of the op's inputs.
  void ConnectPart(Sdpa::Operand operand, const Shape& shape, const Range& part) {
    if (part.size != 0)
      Connect(operand, shape,
              {nullptr, {.offset = part.begin, .strides = TensorType{DType::kF32, shape}.strides()}});
  }

  AttentionPlaces places_;
  FusedWorkspace parts_;
  Sdpa sdpa_;
  std::map<Sdpa::Operand, Wire> wires_;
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
  const FusedAttention attention(preparation);
  ASSIGN_OR_RETURN(const auto plan, SharedPlan(attention.sdpa(), preparation.stream));
  Launcher launcher = [attention, plan](CudaStream& stream, const KernelArgs& args) {
    return attention.Run(*plan, stream, args);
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
  // The other pass may be cuDNN's, and our kernel would draw another mask.
  if (preparation.spec.attrs.As<ops::AttentionAttrs>().dropout != 0) {
    return Annotate("cuDNN does not run this dropout, so set SLUICE_CUDA_DISABLE=fused_attention",
                    launcher.status());
  }
  LogChoice(preparation.spec, absl::StrCat("takes our kernel: ", launcher.status().message()));
  // The command shows no lower severity.
  LOG(ERROR) << "cuDNN does not run " << preparation.spec.op->name << " of "
             << ToString(preparation.spec.inputs[0])
             << ", so a slower kernel does: " << launcher.status().message();
  return Launcher();
}

}  // namespace sluice::cuda
