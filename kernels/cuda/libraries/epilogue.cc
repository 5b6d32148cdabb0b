#include "kernels/cuda/libraries/epilogue.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>

#include "core/ops/ops.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/epilogue_alone.h"

namespace sluice::cuda {

Epilogue::Epilogue(const KernelSpec& spec)
    : ops::Epilogue(spec.attrs.As<ops::Epilogue>()),
      bias(spec.inputs.size() > kBias),
      residual(spec.inputs.size() > kResidual) {
  CHECK(!residual || apart) << "on a GPU a product may not be written over its residual";
}

KernelSpec PlainProduct(KernelSpec spec) {
  spec.attrs.As<ops::Epilogue>() = {};
  spec.inputs.resize(2);
  spec.outputs.resize(1);
  return spec;
}

Preparing Unfused(const Preparation& preparation, Preparer prepare) {
  return [preparation, prepare]() -> absl::StatusOr<Launcher> {
    ASSIGN_OR_RETURN(const Launcher multiply, prepare(preparation.For(PlainProduct(preparation.spec))));
    ASSIGN_OR_RETURN(const Launcher finish,
                     PrepareElementwise(preparation.For(EpilogueAlone(preparation.spec))));
    return [multiply, finish](CudaStream& stream, const KernelArgs& args) {
      RETURN_IF_ERROR(multiply(stream, {args.inputs.first(2), args.outputs.first(1), args.workspace}));
      std::array<void*, 3> terms{args.outputs[0]};
      std::ranges::copy(args.inputs.subspan(Epilogue::kBias), terms.begin() + 1);
      return finish(stream, {std::span(terms).first(args.inputs.size() - 1), args.outputs});
    };
  };
}

absl::StatusOr<Launcher> FusedOrNot(const Preparation& preparation, std::string_view library,
                                    absl::FunctionRef<absl::StatusOr<std::vector<Candidate>>()> fused,
                                    Preparing unfused) {
  absl::StatusOr<std::vector<Candidate>> found = Failed("an operand is empty");
  if (!HasEmptyInput(preparation.spec)) found = fused();
  if (!found.ok())
    LogChoice(preparation.spec, absl::StrCat("refuses the epilogue: ", found.status().message()));
  std::vector<Candidate> candidates = found.value_or(std::vector<Candidate>());
  for (Candidate& candidate : candidates) candidate.name += ", with the epilogue";
  return Fastest(preparation, library, std::move(candidates),
                 Candidate{"the plain product, unfused", std::move(unfused)});
}

}  // namespace sluice::cuda
