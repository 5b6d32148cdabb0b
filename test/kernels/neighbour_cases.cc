// Each case is one of the op table's, with the work of a neighbour done on its inputs or its expected
// results.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/ops/attention.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/head.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "test/kernels/library_cases.h"

namespace sluice::test {
namespace {

Array StoredAs(DType dtype, Array array) {
  array.dtype = dtype;
  return array;
}

OpCase Narrowed(OpCase entry, DType dtype) {
  absl::StrAppend(&entry.name, "_into_", NameOf(dtype));
  entry.composed = {StoredAs(dtype, entry.Expected()[0])};
  entry.attrs.As<ops::RowNormAttrs>().narrow = dtype;
  return entry;
}

OpCase WithOtherPath(OpCase entry) {
  std::mt19937 random(entry.name.size());
  entry.name += "_plus_term";
  entry.composed = entry.Expected();
  Array& dx = entry.composed[0];
  const Array& term = entry.inputs.emplace_back(RandomArray(random, dx.shape));
  for (size_t i = 0; i < dx.values.size(); ++i) dx.values[i] += term.values[i];
  return entry;
}

OpCase BetweenProducts(OpCase entry, DType dtype) {
  absl::StrAppend(&entry.name, "_between_", NameOf(dtype));
  for (double& value : entry.inputs[0].values) value = RoundTo(dtype, value);
  entry.inputs[0].dtype = dtype;
  entry = WithOtherPath(entry);
  entry.composed.push_back(StoredAs(dtype, entry.composed[0]));
  entry.attrs.As<ops::RowNormAttrs>().narrow = dtype;
  return entry;
}

// From a case of kBatchNormGradInput: both gradients.
std::vector<OpCase> RemakingRelu(OpCase entry) {
  std::mt19937 random(entry.name.size());
  const Array& x = entry.inputs[1];
  const Array& moments = entry.inputs[2];
  const Array& gamma = entry.inputs[3];
  const Array beta = RandomArray(random, gamma.shape);
  ops::BatchNormAttrs forward = entry.attrs.As<ops::BatchNormAttrs>();
  forward.relu = true;
  forward.total = forward.variance_total = 1;
  const Array y = Reference(ops::kBatchNorm, forward, {x, moments, gamma, beta})[0];
  OpCase sums = entry;
  sums.name += "_sums_relu";
  sums.op = &ops::kBatchNormGradSums;
  sums.composed = Reference(*sums.op, entry.attrs, {entry.inputs[0], x, moments, y});
  sums.inputs.back() = beta;
  Arrays masked = entry.inputs;
  masked[0] = sums.composed.back();
  sums.composed.pop_back();
  entry.name += "_relu";
  entry.composed = Reference(*entry.op, entry.attrs, masked);
  entry.inputs.push_back(beta);
  for (OpCase* each : {&sums, &entry}) each->attrs.As<ops::BatchNormAttrs>().relu = true;
  return {sums, entry};
}

// Puts [B,T,3,H,D] in the place of the first three.
void Stack(Arrays& arrays) {
  const Shape q = arrays[0].shape;
  Array stack(arrays[0].dtype, {q[0], q[2], 3, q[1], q[3]});
  ForEachIndex(stack.shape,
               [&](const Shape& at) { stack[at] = arrays[at[2]][{at[0], at[3], at[1], at[4]}]; });
  arrays.erase(arrays.begin(), arrays.begin() + 2);
  arrays[0] = stack;
}

OpCase Stacked(OpCase entry) {
  entry.name += "_stacked";
  entry.composed = entry.Expected();
  if (entry.op == &ops::kAttentionGrad) Stack(entry.composed);
  Stack(entry.inputs);
  entry.layouts.erase(entry.layouts.begin(), entry.layouts.begin() + 2);
  entry.attrs.As<ops::AttentionAttrs>().stacked = true;
  return entry;
}

Array WithLongerRows(const Array& array, int64_t padding, double filling) {
  Shape shape = array.shape;
  shape.back() += padding;
  Array longer(array.dtype, shape, filling);
  ForEachIndex(array.shape, [&](const Shape& at) { longer[at] = array[at]; });
  return longer;
}

OpCase WithPadding(OpCase entry) {
  constexpr int64_t kPadding = 7;
  entry.name += "_padded";
  entry.composed = entry.Expected();
  if (entry.op == &ops::kClassSumsGrad) entry.composed[0] = WithLongerRows(entry.composed[0], kPadding, 0);
  entry.inputs[0] = WithLongerRows(entry.inputs[0], kPadding, NAN);
  entry.attrs.As<ops::ClassSumsAttrs>().padding = kPadding;
  return entry;
}

// Its classes are the last axis of the weight, the bias and their gradients.
OpCase WithPaddedClasses(OpCase entry) {
  constexpr int64_t kPadding = 5;
  entry.name += "_padded";
  entry.composed = entry.Expected();
  for (Array* array : {&entry.inputs[1], &entry.inputs[3], &entry.composed[5], &entry.composed[6]})
    *array = WithLongerRows(*array, kPadding, 0);
  entry.attrs.As<ops::ClassSumsAttrs>().padding = kPadding;
  return entry;
}

}  // namespace

std::vector<OpCase> NeighbourCases() {
  std::vector<OpCase> cases;
  for (const OpCase& entry : OpTable()) {
    const auto is = [&](const OpDef& op) { return entry.op == &op; };
    const DType narrow = cases.size() % 3 == 0 ? DType::kF16 : DType::kBF16;
    if (is(ops::kRowNorm) && entry.inputs[0].dtype == DType::kF32) cases.push_back(Narrowed(entry, narrow));
    if (is(ops::kRowNormGrad) && entry.inputs[0].dtype == DType::kF32)
      cases.insert(cases.end(), {WithOtherPath(entry), BetweenProducts(entry, narrow)});
    if (is(ops::kBatchNormGradInput)) std::ranges::move(RemakingRelu(entry), std::back_inserter(cases));
    if ((is(ops::kAttention) || is(ops::kAttentionGrad)) && entry.inputs[0].shape == entry.inputs[1].shape)
      cases.push_back(Stacked(entry));
    if (is(ops::kClassSums) || is(ops::kClassSumsGrad)) cases.push_back(WithPadding(entry));
    if (is(ops::kHead) && entry.Expected().size() == 7) cases.push_back(WithPaddedClasses(entry));
  }
  return cases;
}

}  // namespace sluice::test
