#include "kernels/cpu/runtime/kernel.h"

#include <utility>

#include "core/ops/attention.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "kernels/cpu/runtime/widening.h"

namespace sluice::cpu {
namespace {

// For kernels with loops for f32 and for bf16, but for no mixture of them.
template <KernelFactory* kMake>
std::unique_ptr<CpuKernel> WideningTheRest(const KernelSpec& spec, const Context& context) {
  const bool all_bf16 = std::ranges::all_of(spec.inputs, [&](const TensorType& type) {
    return type.dtype == DType::kBF16 || !IsFloat(type.dtype) || type.shape != spec.inputs[0].shape;
  });
  return all_bf16 ? kMake(spec, context) : Widening(kMake, spec, context);
}

constexpr std::pair<const OpDef*, KernelFactory*> kFactories[] = {
    {&ops::kElementwise, MakeElementwise},
    {&ops::kElementwiseGroup, MakeElementwise},
    {&ops::kReduceSum, MakeReduceSum},
    {&ops::kReduceMax, MakeReduceMax},
    {&ops::kSlice, MakeSlice},
    {&ops::kPad, MakePad},
    {&ops::kConcat, MakeConcat},
    {&ops::kGather, MakeGather},
    {&ops::kScatter, MakeScatter},
    {&ops::kCumSum, MakeCumSum},
    {&ops::kIota, MakeIota},
    {&ops::kRandom, MakeRandom},
    {&ops::kMatMul, MakeProduct},
    {&ops::kGroupedMatMul, MakeGroupedMatMul},
    {&ops::kPack, MakePack},
    {&ops::kConv, MakeProduct},
    {&ops::kConvGradInput, MakeProduct},
    {&ops::kConvGradWeight, MakeProduct},
    {&ops::kMaxPool, WideningTheRest<MakeMaxPool>},
    {&ops::kMaxPoolGrad, WideningTheRest<MakeMaxPoolGrad>},
    {&ops::kUpsample, MakeUpsample},
    {&ops::kUpsampleGrad, MakeUpsampleGrad},
    {&ops::kGridSample, MakeGridSample},
    {&ops::kGridSampleGrad, MakeGridSampleGrad},
    {&ops::kBatchMoments, WideningTheRest<MakeBatchMoments>},
    {&ops::kBatchNorm, WideningTheRest<MakeBatchNorm>},
    {&ops::kBatchNormGradSums, WideningTheRest<MakeBatchNormGradSums>},
    {&ops::kBatchNormGradInput, WideningTheRest<MakeBatchNormGradInput>},
    {&ops::kAttention, MakeAttention},
    {&ops::kAttentionGrad, MakeAttentionGrad},
    {&ops::kRowNorm, MakeRowNorm},
    {&ops::kRowNormGrad, MakeRowNormGrad},
    {&ops::kClassSums, MakeClassSums},
    {&ops::kClassSumsGrad, MakeClassSumsGrad},
};

}  // namespace

void Context::Parallel(int parts, absl::FunctionRef<void(int)> run) const {
  if (parts == 1) {
    run(0);
    return;
  }
  // Always the whole team, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) run(part);
}

std::unique_ptr<CpuKernel> MakeKernel(const KernelSpec& spec, const Context& context) {
  for (const auto& [op, make] : kFactories) {
    if (op->name == spec.op) return make(spec, context);
  }
  return nullptr;
}

}  // namespace sluice::cpu
