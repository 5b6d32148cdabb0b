// Runs a chain's links over one piece after another. A value that only they read is never more than a piece.
#include "core/ops/chain.h"

#include <map>
#include <numeric>

#include "kernels/cpu/runtime/streaming.h"

namespace sluice::cpu {
namespace {

class ChainKernel final : public StreamingKernel {
 public:
  using Kernels = std::vector<std::unique_ptr<CpuKernel>>;

  // All `kernels` stream, but for a leader.
  ChainKernel(const KernelSpec& spec, const ops::Chain& chain, Kernels kernels, int64_t unit,
              const Context& context)
      : StreamingKernel(static_cast<StreamingKernel&>(*kernels.back()).size(), context),
        kernels_(std::move(kernels)),
        leader_(dynamic_cast<const Leader*>(kernels_[0].get())),
        unit_(unit),
        piece_(RoundUp(2 * kPieceElements, kFewestRows * unit)) {
    std::map<int64_t, Place> places;
    for (size_t i = 0; i < spec.inputs.size(); ++i) places[static_cast<int64_t>(i)] = {Place::kInput, i};
    const Shape& results = spec.attrs.As<ops::ChainAttrs>().results;
    for (size_t i = 0; i < results.size(); ++i) places[results[i]] = {Place::kOutput, i};
    if (const std::optional<size_t> output = chain.LeadersOutput())
      places[chain.links()[0].outputs[0]] = {Place::kOutput, *output};
    for (size_t index = 0; index < kernels_.size(); ++index) {
      const ops::Chain::Link& link = chain.links()[index];
      for (size_t i = 0; i < link.outputs.size(); ++i) {
        if (!places.contains(link.outputs[i])) places[link.outputs[i]] = PlaceFor(link, i);
      }
      links_.push_back({operands_.size(), link.inputs.size(), link.outputs.size(),
                        Reserve<std::byte>(kernels_[index]->workspace_bytes())});
      for (const Shape* values : {&link.inputs, &link.outputs}) {
        for (const int64_t value : *values) operands_.push_back(places.at(value));
      }
    }
    addresses_ = Reserve<void*>(std::ssize(operands_), parts());
  }

  int64_t unit() const override { return unit_; }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    if (leader_ == nullptr) return StreamingKernel::Launch(stream, args);
    Begin(args);
    context().Parallel(parts(), [&](int part) { BeginPart(args, part); });
    const auto run = [&](int part, Range piece) { Run(args, part, piece); };
    const Leader::Follow follow = run;
    leader_->Lead(ArgsOf(args, 0, 0), &follow);
    End(args);
    return absl::OkStatus();
  }

  void Begin(const KernelArgs& args) const override {
    FindOperands(args, 0);
    ForEachFollower(args, 0, [](const StreamingKernel& link, const KernelArgs& own) { link.Begin(own); });
  }

  void BeginPart(const KernelArgs& args, int part) const override {
    FindOperands(args, part);
    ForEachFollower(args, part,
                    [&](const StreamingKernel& link, const KernelArgs& own) { link.BeginPart(own, part); });
  }

  void Run(const KernelArgs& args, int part, Range all) const override {
    void** addresses = addresses_.In(args, part);
    ForEachBlock(all, piece_, [&](Range piece) {
      for (size_t i = 0; i < operands_.size(); ++i) {
        const Place& place = operands_[i];
        if (place.kind != Place::kPiece) continue;
        // Where the tensor would begin, if this were a piece of it.
        const uintptr_t start =
            reinterpret_cast<uintptr_t>(place.scratch.In(args, part)) - piece.begin * place.width;
        addresses[i] = reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
      }
      ForEachFollower(args, part, [&](const StreamingKernel& link, const KernelArgs& own) {
        link.Run(own, part, piece);
      });
    });
  }

  void End(const KernelArgs& args) const override {
    ForEachFollower(args, 0, [](const StreamingKernel& link, const KernelArgs& own) { link.End(own); });
  }

 private:
  // Sums by column need a few.
  static constexpr int64_t kFewestRows = 8;

  struct Place {
    enum Kind : uint8_t { kInput, kOutput, kWhole, kPiece };
    Kind kind = kInput;
    size_t number = 0;
    Scratch<std::byte> scratch;
    int64_t width = 0;
  };
  struct Link {
    size_t first = 0;  // Among the operands.
    size_t inputs = 0;
    size_t outputs = 0;
    Scratch<std::byte> workspace;
  };

  // For an output that is no result.
  Place PlaceFor(const ops::Chain::Link& link, size_t output) {
    const TensorType& type = link.spec.outputs[output];
    if (link.streams.leads || std::ranges::count(link.streams.outputs, output) == 0)
      return {.kind = Place::kWhole, .scratch = Reserve<std::byte>(type.bytes())};
    return {.kind = Place::kPiece,
            .scratch = Reserve<std::byte>(piece_ * SizeOf(type.dtype), parts()),
            .width = SizeOf(type.dtype)};
  }

  void FindOperands(const KernelArgs& args, int part) const {
    std::ranges::transform(operands_, addresses_.In(args, part), [&](const Place& place) -> void* {
      if (place.kind == Place::kInput) return args.inputs[place.number];
      return place.kind == Place::kOutput ? args.outputs[place.number] : place.scratch.In(args);
    });
  }

  KernelArgs ArgsOf(const KernelArgs& args, size_t index, int part) const {
    const Link& link = links_[index];
    void* const* first = addresses_.In(args, part) + link.first;
    return {{first, link.inputs}, {first + link.inputs, link.outputs}, link.workspace.In(args)};
  }

  void ForEachFollower(const KernelArgs& args, int part,
                       absl::FunctionRef<void(const StreamingKernel&, const KernelArgs&)> visit) const {
    for (size_t index = leader_ == nullptr ? 0 : 1; index < kernels_.size(); ++index)
      visit(static_cast<const StreamingKernel&>(*kernels_[index]), ArgsOf(args, index, part));
  }

  Kernels kernels_;
  const Leader* leader_;
  int64_t unit_;
  int64_t piece_;
  std::vector<Link> links_;
  std::vector<Place> operands_;
  Scratch<void*> addresses_;
};

std::unique_ptr<CpuKernel> MakeChain(const KernelSpec& spec, const Context& context) {
  constexpr int64_t kLongestUnit = 8192;
  const ops::Chain chain(spec);
  ChainKernel::Kernels kernels;
  int64_t unit = 1;
  int parts = 1;
  for (const ops::Chain::Link& link : chain.links()) {
    const auto* follower =
        dynamic_cast<StreamingKernel*>(kernels.emplace_back(MakeKernel(link.spec, context)).get());
    if (link.streams.leads) continue;
    if (follower == nullptr) return nullptr;
    unit = std::lcm(unit, follower->unit());
    parts = follower->parts();
  }
  const auto* leader = dynamic_cast<const Leader*>(kernels[0].get());
  if (unit > kLongestUnit ||
      (chain.links()[0].streams.leads && (leader == nullptr || !leader->Leads(parts, unit))))
    return nullptr;
  return std::make_unique<ChainKernel>(spec, chain, std::move(kernels), unit, context);
}

const KernelEntry kChainEntry(ops::kChain, MakeChain);

}  // namespace
}  // namespace sluice::cpu
