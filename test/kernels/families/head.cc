#include "core/ops/head.h"

#include <cmath>

#include "test/kernels/family.h"

namespace sluice::test {
namespace {

Array HeadProduct(const Array& a, const Array& b, ops::Transposes transposes) {
  Array product = Reference(ops::kMatMul, ops::MatMulAttrs{transposes}, {a, b})[0];
  product.dtype = DType::kF32;
  return product;
}

// With all logits at once.
Arrays WholeHead(const ops::HeadAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const Array& w = inputs[1];
  const Array& labels = inputs[2];
  Array logits = HeadProduct(x, w, {.b = attrs.classes_first});
  if (attrs.bias) ForEachIndex(logits.shape, [&](const Shape& at) { logits[at] += inputs[3][{at[1]}]; });
  const auto leave_out = [&](Array& array) {
    ForEachIndex(array.shape, [&](const Shape& at) { array[at] = labels[{at[0]}] < 0 ? 0 : array[at]; });
  };
  Arrays outputs = Reference(ops::kClassSums, attrs.sums, {logits, labels});
  Arrays operands{logits, labels, outputs[0], outputs[1], outputs[3]};
  std::ranges::for_each(outputs, leave_out);
  if (!attrs.differentiates()) return outputs;

  operands.insert(operands.end(), inputs.end() - 3, inputs.end());
  Array dlogits = Reference(ops::kClassSumsGrad, attrs.sums, operands)[0];
  leave_out(dlogits);
  if (attrs.dx) outputs.push_back(HeadProduct(dlogits, w, {.b = !attrs.classes_first}));
  if (attrs.dw)
    outputs.push_back(attrs.classes_first ? HeadProduct(dlogits, x, {.a = true})
                                          : HeadProduct(x, dlogits, {.a = true}));
  if (attrs.dbias) {
    Array& dbias = outputs.emplace_back(DType::kF32, inputs[3].shape);
    ForEachIndex(dlogits.shape, [&](const Shape& at) { dbias[{at[1]}] += dlogits[at]; });
  }
  return outputs;
}

class HeadCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    using enum DType;
    const ops::HeadAttrs tied{.classes_first = true, .dx = true, .dw = true, .piece_rows = 8};
    const ops::HeadAttrs biased{
        .sums = {.parts = 2}, .bias = true, .dx = true, .dw = true, .dbias = true, .piece_rows = 8};
    AddCase("sums", {.sums = {.parts = 3}, .classes_first = true, .piece_rows = 4}, {11, 5, 13});
    AddCase("sums_with_bias", {.sums = {.parts = 2, .start = 3}, .bias = true}, {7, 4, 9});
    AddCase("tied", tied, {29, 6, 37});
    AddCase("biased", biased, {29, 5, 18});
    AddCase("bias_alone", {.bias = true, .dbias = true, .piece_rows = 2}, {7, 3, 10});
    AddCase("no_rows", biased, {0, 5, 18});
    std::ranges::fill(AddCase("all_left_out", biased, {4, 5, 18}).inputs[2].values, -100);
    for (const DType dtype : {kBF16, kF16}) {
      AddCase(absl::StrCat("tied_", NameOf(dtype)), tied, {29, 8, 40}, dtype, dtype);
      AddCase(absl::StrCat("odd_", NameOf(dtype)), biased, {29, 5, 19}, dtype, dtype);
    }
    AddCase("frozen_bf16", {.classes_first = true, .dx = true, .piece_rows = 8}, {29, 7, 37}, kF32, kBF16);
    AddCase("stored_f16", biased, {29, 7, 37}, kF32, kF16);
    // On a GPU a piece has 128 rows at least: these have three whole pieces, and two and a rest.
    AddCase("whole_pieces", {.classes_first = true, .dw = true, .piece_rows = 128}, {384, 4, 9}).large = true;
    ops::HeadAttrs attrs = biased;
    attrs.piece_rows = 128;
    AddCase("short_piece", attrs, {301, 4, 9}).large = true;
    // Several blocks of a 16-bit weight, along both of its axes.
    AddCase("wide_bf16", {.classes_first = true, .dx = true}, {5, 531, 601}, kF32, kBF16).large = true;
    return std::move(cases_);
  }

 private:
  struct Sizes {
    int64_t rows, width, classes;
  };

  // In 16 bits, quarters, so that no logit is rounded and the best class is the reference's.
  Array Factor(const Shape& shape, DType dtype, DType product) {
    Array array = RandomArray(random_, shape, dtype);
    for (double& value : array.values) value = product == DType::kF32 ? value : std::round(value * 4) / 4;
    return array;
  }

  OpCase& AddCase(std::string_view name, const ops::HeadAttrs& attrs, Sizes sizes, DType dtype = DType::kF32,
                  DType stored = DType::kF32) {
    const auto [rows, width, classes] = sizes;
    Array labels = RandomArray(random_, {rows}, DType::kI64, 0, static_cast<double>(classes));
    for (double& label : labels.values) label = random_() % 3 == 0 ? -100 : label;
    Arrays inputs{Factor({rows, width}, dtype, dtype),
                  Factor(attrs.classes_first ? Shape{classes, width} : Shape{width, classes}, stored, dtype),
                  labels};
    for (double& value : inputs[0].values) value /= width > 100 ? 8 : 1;
    if (attrs.bias) inputs.push_back(Factor({classes}, dtype, dtype));
    for (int i = 0; i < 3 && attrs.differentiates(); ++i) inputs.push_back(Any({rows, attrs.sums.parts}));
    OpCase& entry = Add(ops::kHead, name, attrs, inputs);
    entry.smooth = !attrs.differentiates();
    // The logits' gradient is rounded to x's type.
    if (dtype != DType::kF32) entry.tolerance = dtype == DType::kBF16 ? 0x1p-7 : 0x1p-10;
    return entry;
  }
};

}  // namespace

Family HeadFamily() {
  return {{{&ops::kHead, WholeHead}}, [] { return HeadCaseList().Build(); }};
}

}  // namespace sluice::test
