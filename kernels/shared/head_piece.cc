#include "kernels/shared/head_piece.h"

#include <algorithm>

#include "core/backend/expr.h"

namespace sluice {
namespace {

constexpr size_t kHeadX = HeadPlaces::kInputs;
constexpr size_t kHeadW = kHeadX + 1;
constexpr size_t kHeadBias = kHeadX + 3;

HeadRows RowsAt(size_t place, const TensorType& type) {
  return {place, (type.rank() == 1 ? 1 : type.shape[1]) * SizeOf(type.dtype)};
}

class HeadStepList {
 public:
  HeadStepList(const KernelSpec& head, int64_t rows) : attrs_(head.attrs.As<ops::HeadAttrs>()) {
    std::ranges::copy(head.inputs, types_.begin() + HeadPlaces::kInputs);
    std::ranges::copy(head.outputs, types_.begin() + HeadPlaces::kOutputs);
    for (const auto& operands : {InputsByRow(head), OutputsByRow(head)}) {
      for (const HeadRows& operand : operands) types_[operand.place].shape[0] = rows;
    }
    const DType dtype = types_[kHeadX].dtype;
    types_[kLogits] = {dtype, {rows, types_[kHeadW].shape[attrs_.classes_first ? 0 : 1]}};
    types_[HeadPlaces::kOnes] = {dtype, {1, rows}};
  }

  std::vector<HeadStep> Build(bool epilogue) && {
    std::vector<size_t> factors{kHeadX, kHeadW};
    if (attrs_.bias && epilogue) factors.push_back(kHeadBias);
    Multiply(factors, {.b = attrs_.classes_first}, kLogits);
    if (attrs_.bias && !epilogue) AddBias();
    Add(ops::kClassSums, attrs_.sums, {kLogits, kLabels}, {kTop, kTop + 1, kTop + 2, kTop + 3});
    if (attrs_.differentiates()) Differentiate();
    return std::move(steps_);
  }

 private:
  static constexpr size_t kLabels = HeadPlaces::kInputs + ops::kHeadLabels;
  static constexpr size_t kTop = HeadPlaces::kOutputs;
  static constexpr size_t kLogits = HeadPlaces::kLogits;

  void AddBias() {
    const TensorType& logits = types_[kLogits];
    ExprBuilder builder;
    const auto term = [&](int number) { return Cast(builder.Input(number, logits.dtype), DType::kF32); };
    const Scalar product = term(0);
    const Expr sum = builder.Finish({Cast(product + term(1), logits.dtype)});
    Add(ops::kElementwise, ops::ElementwiseAttrs{sum, logits.shape}, {kLogits, kHeadBias}, {kLogits});
  }

  void Differentiate() {
    const size_t dtop = kHeadBias + (attrs_.bias ? 1 : 0);
    Add(ops::kClassSumsGrad, attrs_.sums,
        {kLogits, kLabels, kTop, kTop + 1, kTop + 3, dtop, dtop + 1, dtop + 2}, {kLogits});
    size_t result = kTop + ops::kHeadSums;
    if (attrs_.dx) Multiply({kLogits, kHeadW}, {.b = !attrs_.classes_first}, result++);
    if (attrs_.dw) {
      SumOverPieces(attrs_.classes_first ? std::vector{kLogits, kHeadX} : std::vector{kHeadX, kLogits},
                    {.a = true}, result++);
    }
    if (!attrs_.dbias) return;
    const TensorType& ones = types_[HeadPlaces::kOnes];
    ExprBuilder builder;
    const Expr one = builder.Finish({builder.Constant(1, ones.dtype)});
    Add(ops::kElementwise, ops::ElementwiseAttrs{one, ones.shape}, {}, {HeadPlaces::kOnes});
    types_[result].shape = {1, types_[kLogits].shape[1]};
    SumOverPieces({HeadPlaces::kOnes, kLogits}, {}, result);
  }

  void SumOverPieces(const std::vector<size_t>& factors, ops::Transposes transposes, size_t result) {
    Multiply(factors, transposes, result).pieces = HeadStep::Pieces::kFirst;
    Multiply(factors, transposes, result).pieces = HeadStep::Pieces::kLater;
  }

  HeadStep& Multiply(const std::vector<size_t>& factors, ops::Transposes transposes, size_t result) {
    ops::MatMulAttrs attrs{transposes, attrs_.rounding};
    attrs.rounding.f32_result = types_[result].dtype != types_[kHeadX].dtype;
    return Add(ops::kMatMul, attrs, factors, {result});
  }

  HeadStep& Add(const OpDef& op, const Attrs& attrs, const std::vector<size_t>& inputs,
                const std::vector<size_t>& outputs) {
    HeadStep& step = steps_.emplace_back(HeadStep{{&op, attrs}, inputs, outputs});
    for (const size_t place : inputs) step.spec.inputs.push_back(types_[place]);
    for (const size_t place : outputs) step.spec.outputs.push_back(types_[place]);
    return step;
  }

  ops::HeadAttrs attrs_;
  std::array<TensorType, HeadPlaces::kOnes + 1> types_;
  std::vector<HeadStep> steps_;
};

}  // namespace

HeadPlaces::HeadPlaces(const KernelArgs& args) {
  std::ranges::copy(args.inputs, addresses.begin() + kInputs);
  std::ranges::copy(args.outputs, addresses.begin() + kOutputs);
}

std::vector<HeadRows> InputsByRow(const KernelSpec& head) {
  const bool bias = head.attrs.As<ops::HeadAttrs>().bias;
  std::vector<HeadRows> rows;
  for (size_t i = 0; i < head.inputs.size(); ++i) {
    if (i != kHeadW && !(bias && i == kHeadBias)) rows.push_back(RowsAt(i, head.inputs[i]));
  }
  return rows;
}

std::vector<HeadRows> OutputsByRow(const KernelSpec& head) {
  std::vector<HeadRows> rows(ops::kHeadSums + (head.attrs.As<ops::HeadAttrs>().dx ? 1 : 0));
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = RowsAt(HeadPlaces::kOutputs + i, head.outputs[i]);
  return rows;
}

absl::Status HeadStep::Run(const HeadPlaces& places, bool first_piece, void* workspace,
                           absl::FunctionRef<absl::Status(const KernelArgs&)> launch) const {
  if (pieces == (first_piece ? Pieces::kLater : Pieces::kFirst)) return absl::OkStatus();
  decltype(places.addresses) operands{};
  const auto address = [&](size_t place) { return places.addresses[place]; };
  std::ranges::transform(inputs, operands.begin(), address);
  std::ranges::transform(outputs, operands.begin() + inputs.size(), address);
  return launch({std::span(operands).first(inputs.size()),
                 std::span(operands).subspan(inputs.size(), outputs.size()), workspace});
}

std::vector<HeadStep> HeadSteps(const KernelSpec& head, int64_t rows, bool epilogue) {
  return HeadStepList(head, rows).Build(epilogue);
}

}  // namespace sluice
