// Prepares each op of core/ops/ops.h.
#pragma once

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

absl::StatusOr<Launcher> PrepareElementwise(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareElementwiseGroup(const Preparation& preparation);
// For a part of another kernel: adds up floats of one shape in f32. One term is a change of type or layout.
absl::StatusOr<Launcher> PrepareSum(const Preparation& preparation, const std::vector<TensorType>& terms,
                                    const TensorType& sum);

absl::StatusOr<Launcher> PrepareReduceSum(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareReduceMax(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareSlice(const Preparation& preparation);
absl::StatusOr<Launcher> PreparePad(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareConcat(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareGather(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareScatter(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareCumSum(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareIota(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareRandom(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareMatMul(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareGroupedMatMul(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareConv(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareConvGradInput(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareConvGradWeight(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareMaxPool(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareMaxPoolGrad(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareUpsample(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareUpsampleGrad(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareGridSample(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareGridSampleGrad(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareBatchMoments(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareBatchNorm(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareBatchNormGradSums(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareBatchNormGradInput(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareAttention(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareAttentionGrad(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareRowNorm(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareRowNormGrad(const Preparation& preparation);

absl::StatusOr<Launcher> PrepareClassSums(const Preparation& preparation);
absl::StatusOr<Launcher> PrepareClassSumsGrad(const Preparation& preparation);

}  // namespace sluice::cuda
