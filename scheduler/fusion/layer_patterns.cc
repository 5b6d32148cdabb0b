#include "scheduler/fusion/layer_patterns.h"

#include <algorithm>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/rewrite/patterns.h"

namespace sluice {
namespace {

// batch_norm(x) + residual
void AbsorbResidual(Rewriter& rewriter, int index) {
  Node norm = rewriter.node(index);
  const int add = rewriter.SoleReader(norm.outputs[0]).value_or(-1);
  if (norm.inputs.size() != 4 || norm.attrs.As<ops::BatchNormAttrs>().relu ||
      !Applies(rewriter, add, ScalarOp::kAdd, index))
    return;
  const ValueIds& terms = rewriter.node(add).inputs;
  const ValueId residual = terms[terms[0] == norm.outputs[0] ? 1 : 0];
  if (rewriter.producer(residual) >= index) return;
  norm.inputs.push_back(residual);
  norm.outputs[0] = rewriter.node(add).outputs[0];
  Merge(rewriter, add, index, std::move(norm));
}

// relu(batch_norm(x))
void AbsorbRelu(Rewriter& rewriter, int index) {
  Node norm = rewriter.node(index);
  const int relu = rewriter.SoleReader(norm.outputs[0]).value_or(-1);
  if (!Applies(rewriter, relu, ScalarOp::kRelu, index)) return;
  norm.attrs.As<ops::BatchNormAttrs>().relu = true;
  norm.outputs[0] = rewriter.node(relu).outputs[0];
  Merge(rewriter, relu, index, std::move(norm));
}

// batch_norm_grad_sums(relu_grad(dy, y)), which then makes the masked gradient for its other readers too.
void AbsorbReluGrad(Rewriter& rewriter, int index) {
  Node sums = rewriter.node(index);
  const ValueId masked = sums.inputs[0];
  const int mask = rewriter.producer(masked);
  const auto earlier = [&](int reader) { return reader != Graph::kResult && reader < index; };
  if (sums.inputs.size() != 3 || !Applies(rewriter, mask, ScalarOp::kReluGrad, index) ||
      std::ranges::any_of(rewriter.readers(masked), earlier)) {
    return;
  }
  sums.inputs[0] = rewriter.node(mask).inputs[0];
  sums.inputs.push_back(rewriter.node(mask).inputs[1]);
  sums.outputs.push_back(masked);
  Merge(rewriter, mask, index, std::move(sums));
}

// The same over dy + dy2, where the two paths of a residual block meet.
void AbsorbGradientSum(Rewriter& rewriter, int index) {
  Node sums = rewriter.node(index);
  const int add = rewriter.producer(sums.inputs[0]);
  if (sums.inputs.size() != 4 || rewriter.SoleReader(sums.inputs[0]) != index ||
      !Applies(rewriter, add, ScalarOp::kAdd, index)) {
    return;
  }
  sums.inputs[0] = rewriter.node(add).inputs[0];
  sums.inputs.push_back(rewriter.node(add).inputs[1]);
  Merge(rewriter, add, index, std::move(sums));
}

// Only the gradient needs to know which element of each window was the largest.
void DropUnreadChoice(Rewriter& rewriter, int index) {
  Node pool = rewriter.node(index);
  if (pool.outputs.size() != 2 || !rewriter.readers(pool.outputs[1]).empty()) return;
  pool.outputs.pop_back();
  pool.attrs.As<ops::PoolAttrs>().values_only = true;
  rewriter.Replace(index, std::move(pool));
}

// x + scatter(zeros, updates), as where an embedding's gradient meets that of a head which is tied to it.
void ScatterOntoTerm(Rewriter& rewriter, int index) {
  Node scatter = rewriter.node(index);
  const int add = rewriter.SoleReader(scatter.outputs[0]).value_or(-1);
  if (scatter.inputs.size() != 2 || !Applies(rewriter, add, ScalarOp::kAdd, index)) return;
  const ValueIds& terms = rewriter.node(add).inputs;
  const ValueId term = terms[terms[0] == scatter.outputs[0] ? 1 : 0];
  if (rewriter.SoleReader(term) != add || rewriter.producer(term) >= index) return;
  scatter.inputs.insert(scatter.inputs.begin(), term);
  scatter.attrs.As<ops::ScatterAttrs>().combine = ops::Combine::kAdd;
  scatter.outputs = rewriter.node(add).outputs;
  Merge(rewriter, add, index, std::move(scatter));
}

constexpr Pattern kLayerPatterns[] = {
    {&ops::kBatchNorm, AbsorbResidual},         {&ops::kBatchNorm, AbsorbRelu},
    {&ops::kBatchNormGradSums, AbsorbReluGrad}, {&ops::kBatchNormGradSums, AbsorbGradientSum},
    {&ops::kMaxPool, DropUnreadChoice},         {&ops::kScatter, ScatterOntoTerm},
};

}  // namespace

void ApplyLayerPatterns(Rewriter& rewriter) { ApplyPatterns(rewriter, kLayerPatterns); }

}  // namespace sluice
