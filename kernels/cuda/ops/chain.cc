// A chain is one generated kernel. One that a product leads is a graph for cuDNN, if that proves faster than
// the product and then such a kernel.
#include "kernels/cuda/libraries/led_chain.h"
#include "kernels/cuda/ops/chain_source.h"
#include "kernels/cuda/ops/generated_kernel.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

absl::Status DescribeAllChannels(const ChainFormula& formula, CudaStream& stream, const KernelArgs& args) {
  for (const ChainFormula::Channels& each : formula.channels) {
    const DescribeChannels kernel{
        .statistics = {AddressOf<double>(each.moments, args), formula.width, each.values, each.attrs.eps},
        .samples = static_cast<double>(each.attrs.counts[0]),
        .total = static_cast<double>(each.attrs.total),
        .variance_total = static_cast<double>(each.attrs.variance_total),
        .pitch = formula.vector_bytes() / SizeOf(DType::kF32),
        .gamma = AddressOf<float>(each.gamma, args),
        .beta = AddressOf<float>(each.beta, args),
        .sums = AddressOf<float>(each.sums, args),
        .vectors = AddressOf<float>(each.vectors, args),
        .mean_share = AddressOf<float>(each.mean_share, args),
        .variance_share = AddressOf<float>(each.variance_share, args)};
    RETURN_IF_ERROR(Launch(kernel, BlocksFor(formula.width), stream));
  }
  return absl::OkStatus();
}

// `compute` reads the channels' vectors, and leaves the partials of so many parts.
Launcher WithVectorsAndSums(const ChainFormula& formula, int64_t parts, const Launcher& compute) {
  return [=](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(DescribeAllChannels(formula, stream, args));
    RETURN_IF_ERROR(compute(stream, args));
    if (formula.column_sums() == 0) return absl::OkStatus();
    SumPartials kernel{TilePartials(parts, formula.column_sums() * formula.width), formula.width,
                       AddressOf<float>(formula.partials, args)};
    for (int sum = 0; const ChainFormula::Result& result : formula.results) {
      if (result.kind != ChainFormula::Result::Kind::kColumnSum) continue;
      kernel.totals[sum++] = {AddressOf<float>(result.place, args), AddressOf<float>(result.copy, args),
                              AddressOf<double>(result.as_f64, args)};
    }
    RETURN_IF_ERROR(Launch(kernel, kernel.tiling.blocks(), stream));
    for (const auto& [x, moments] : formula.moments) {
      const MendMoments mend{formula.rows, formula.width, AddressOf<BFloat>(x, args),
                             AddressOf<double>(moments, args)};
      RETURN_IF_ERROR(Launch(mend, formula.width, stream));
    }
    return absl::OkStatus();
  };
}

absl::StatusOr<Launcher> PrepareGenerated(const Preparation& preparation, const ChainFormula& formula) {
  const ChainGrid grid(formula, Enabled(Optimization::kWideAccess));
  ElementwiseSource source = PrintChain(formula, grid);
  ASSIGN_OR_RETURN(cudaKernel_t kernel, LoadedKernel(source.text, preparation.architecture));
  std::vector<Place> places;
  places.reserve(formula.operands.size() + formula.results.size() + 1);
  for (const ChainFormula::Operand& operand : formula.operands) places.push_back(operand.place);
  for (const ChainFormula::Result& result : formula.results) places.push_back(result.place);
  places.push_back(formula.partials);
  return WithVectorsAndSums(formula, grid.parts,
                            [=, blocks = source.blocks, words = std::move(source.words)](
                                CudaStream& stream, const KernelArgs& args) mutable {
                              for (size_t i = 0; i < places.size(); ++i)
                                words[i] = reinterpret_cast<uintptr_t>(AddressOf(places[i], args));
                              return LaunchFunction(kernel, words.data(), blocks, stream);
                            });
}

// A link's own kernel, on the chain's operands.
absl::StatusOr<Launcher> PrepareLink(const Preparation& preparation, int64_t kept_bytes,
                                     const KernelSpec& link, const std::vector<Place>& inputs,
                                     const std::vector<Place>& outputs) {
  ASSIGN_OR_RETURN(const Launcher launch, KernelEntry::Find (*link.op)(preparation.For(link, kept_bytes)));
  return [=](CudaStream& stream, const KernelArgs& args) {
    const auto addresses = [&](const std::vector<Place>& places) {
      std::vector<void*> all(places.size());
      for (size_t i = 0; i < all.size(); ++i) all[i] = AddressOf(places[i], args);
      return all;
    };
    return launch(stream,
                  {addresses(inputs), addresses(outputs), static_cast<char*>(args.workspace) + kept_bytes});
  };
}

absl::StatusOr<Launcher> PrepareApart(const Preparation& preparation, const ChainFormula& formula) {
  ASSIGN_OR_RETURN(const Launcher lead, PrepareLink(preparation, formula.kept_bytes, *formula.leader,
                                                    formula.leader_inputs, {formula.operands[0].place}));
  ASSIGN_OR_RETURN(const Launcher follow,
                   formula.follower ? PrepareLink(preparation, formula.kept_bytes, *formula.follower,
                                                  formula.follower_inputs, formula.follower_outputs)
                                    : PrepareGenerated(preparation, formula));
  return [=](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(lead(stream, args));
    return follow(stream, args);
  };
}

absl::StatusOr<Launcher> PrepareChain(const Preparation& preparation) {
  const std::optional<ChainFormula> formula = ChainFormula::Of(preparation.spec);
  if (!formula) return Failed("the CUDA back end has no kernel for this chain");
  if (!formula->leader) return PrepareGenerated(preparation, *formula);
  return FusedOrApart(
      preparation, *formula, [&](const Launcher& fused) { return WithVectorsAndSums(*formula, 1, fused); },
      [&] { return PrepareApart(preparation, *formula); });
}

const KernelEntry kChainEntry(ops::kChain, PrepareChain);

}  // namespace
}  // namespace sluice::cuda
