#include "kernels/cuda/libraries/epilogue.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

// (the product, then the spec's bias and residual) -> the spec's outputs
KernelSpec Finish(const KernelSpec& spec) {
  const Epilogue epilogue(spec);
  const TensorType& result = spec.outputs[0];
  KernelSpec finish{.op = &ops::kElementwise, .inputs = {result}, .outputs = spec.outputs};
  if (epilogue.bias) {
    Shape channels(result.rank() - 1, 1);
    channels[0] = result.shape[1];
    finish.inputs.push_back({result.dtype, channels});
  }
  if (epilogue.residual) finish.inputs.push_back(spec.inputs[Epilogue::kResidual]);

  ExprBuilder builder;
  const auto input = [&](int number) { return Cast(builder.Input(number, result.dtype), DType::kF32); };
  Scalar sum = input(0);
  for (int term = 1; term < std::ssize(finish.inputs); ++term) sum = sum + input(term);
  const Scalar activated = epilogue.relu   ? Apply(ScalarOp::kRelu, sum)
                           : epilogue.gelu ? ops::Gelu(sum, /*approximate=*/true)
                                           : sum;
  std::vector<Scalar> results{Cast(activated, result.dtype)};
  if (epilogue.keeps_sum) results.push_back(Cast(sum, result.dtype));
  finish.attrs = ops::ElementwiseAttrs{builder.Finish(results), result.shape};
  return finish;
}

}  // namespace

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
    ASSIGN_OR_RETURN(const Launcher finish, PrepareElementwise(preparation.For(Finish(preparation.spec))));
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
