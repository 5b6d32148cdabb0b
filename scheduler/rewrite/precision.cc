// A value that the model made as f32 is "lowered" if it is now stored in 16 bits. Products lower their
// results, and other ops pass that on for as long as it is harmless.
#include "scheduler/rewrite/precision.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"

namespace sluice {
namespace {

bool ReadsAny(const Node& node, const std::vector<bool>& values) {
  return std::ranges::any_of(node.inputs, [&](ValueId input) { return values[input]; });
}

// For each value, whether it depends on the batch or on a random draw, and not on weights alone.
std::vector<bool> FindActivations(const Graph& graph) {
  std::vector<bool> active(graph.value_count());
  for (const GraphInput& input : graph.inputs) active[input.value] = true;
  for (const Variable& variable : graph.variables)
    active[variable.value] =
        variable.kind == Variable::Kind::kOptimizer || variable.kind == Variable::Kind::kState;
  for (const Node& node : graph.nodes) {
    const bool any = ReadsAny(node, active);
    for (const ValueId output : node.outputs) active[output] = any || node.origin.synthetic;
  }
  return active;
}

bool CastsToFloat(const Node& node, std::initializer_list<DType> from) {
  if (!node.attrs.Has<Expr>()) return false;
  const std::vector<Instr>& code = node.attrs.As<Expr>().code;
  return std::ranges::any_of(code, [&](const Instr& instr) {
    return instr.op == ScalarOp::kCast && IsFloat(instr.dtype) &&
           std::ranges::count(from, code[instr.args[0]].dtype) > 0;
  });
}

// Such as the positions that an exporter has computed. bf16 holds the integers up to 256.
bool HoldsLargeIntegers(const Tensor& tensor) {
  if (tensor.dtype() != DType::kF32 || tensor.size() < 2) return false;
  const std::span<const float> values = tensor.values<float>();
  return std::ranges::all_of(values, [](float value) { return value == std::floor(value); }) &&
         std::ranges::any_of(values, [](float value) { return std::isfinite(value) && value > 256; });
}

// For each value, whether it is floats made from integers, such as positions and counts, with no other
// activation and no product on the way. Their neighbours must stay apart, which in 16 bits they do not.
// Pixels and masks do fit, until a mask is summed.
std::vector<bool> FindFromIntegers(const Graph& graph, const std::vector<bool>& active) {
  std::vector<bool> from_integers(graph.value_count());
  std::vector<bool> masks(graph.value_count());
  for (const GraphConstant& constant : graph.constants)
    from_integers[constant.value] = HoldsLargeIntegers(constant.tensor);
  const auto is_other = [&](ValueId value) {
    const DType dtype = graph.type(value).dtype;
    return active[value] && (IsFloat(dtype) || dtype == DType::kU8) && !from_integers[value] && !masks[value];
  };
  for (const Node& node : graph.nodes) {
    if (node.op->precision == PrecisionClass::kLow) continue;
    const bool maps = node.attrs.Has<Expr>() || node.op == &ops::kRotate;
    const bool computes = maps || node.op->precision == PrecisionClass::kFull;
    if (computes && std::ranges::any_of(node.inputs, is_other)) continue;
    const bool sums = computes && !maps;
    const bool integers = ReadsAny(node, from_integers) || CastsToFloat(node, {DType::kI64, DType::kI32}) ||
                          (sums && ReadsAny(node, masks));
    const bool mask = std::ranges::none_of(node.inputs, is_other) &&
                      (ReadsAny(node, masks) || CastsToFloat(node, {DType::kBool}));
    for (const ValueId output : node.outputs) {
      if (!IsFloat(graph.type(output).dtype)) continue;
      from_integers[output] = integers;
      masks[output] = mask;
    }
  }
  return from_integers;
}

// For each value, whether it is a result or some op will read it as f32, directly or through views.
std::vector<bool> FindWantedWide(const Graph& graph) {
  std::vector<bool> wanted(graph.value_count());
  for (const ValueId result : graph.ResultValues()) wanted[result] = true;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool passes_on = node.op->kind != OpKind::kKernel && wanted[node.outputs[0]];
    if (node.op->precision != PrecisionClass::kFull && !passes_on) continue;
    for (const ValueId input : node.inputs) wanted[input] = true;
  }
  return wanted;
}

class Lowering {
 public:
  Lowering(Graph& graph, DType half)
      : graph_(graph),
        half_(half),
        active_(FindActivations(graph)),
        from_integers_(FindFromIntegers(graph, active_)),
        wanted_wide_(FindWantedWide(graph)),
        lowered_(graph.value_count()) {}

  void Run() {
    std::vector<bool> is_result(graph_.value_count());
    for (const ValueId result : graph_.ResultValues()) is_result[result] = true;
    for (Node& node : std::exchange(graph_.nodes, {})) {
      graph_.origin = node.origin;
      if (node.attrs.Has<Expr>()) {
        LowerExpression(node);
      } else {
        LowerOperands(node);
      }
      graph_.nodes.push_back(node);
      for (const ValueId output : node.outputs) {
        if (is_result[output]) Declared(output);
      }
    }
    for (ValueId* result : graph_.Results()) *result = Declared(*result);
    graph_.origin = {};
  }

 private:
  bool IsWide(ValueId value) const { return graph_.info(value).type.dtype == DType::kF32; }

  // One cast serves all readers.
  ValueId CastOf(ValueId value) {
    const auto [entry, is_new] = casts_.try_emplace(value);
    if (is_new) entry->second = ops::Convert(graph_, value, IsWide(value) ? half_ : DType::kF32);
    return entry->second;
  }
  ValueId Declared(ValueId value) { return lowered_[value] ? CastOf(value) : value; }

  void Store(ValueId output, DType dtype) {
    lowered_[output] = IsWide(output) && dtype == half_;
    graph_.info(output).type.dtype = dtype;
  }

  void LowerOperands(Node& node) {
    // A product of weights alone stays f32, so that its gradient is summed over the samples in f32.
    const bool narrows = node.op->precision == PrecisionClass::kLow && active_[node.outputs[0]] &&
                         !ReadsAny(node, from_integers_);
    if (narrows || node.op->precision == PrecisionClass::kAny) {
      KernelSpec spec = graph_.SpecOf(node);
      spec.outputs.clear();
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (narrows && IsWide(node.inputs[i])) spec.inputs[i].dtype = half_;
      }
      // An op may refuse a mixture, as concat does, and then gets what the model gave it.
      if (const absl::StatusOr<std::vector<TensorType>> types = node.op->infer(spec); types.ok()) {
        for (ValueId& input : node.inputs) input = narrows && IsWide(input) ? CastOf(input) : input;
        for (size_t i = 0; i < node.outputs.size(); ++i) Store(node.outputs[i], (*types)[i].dtype);
        return;
      }
    }
    for (ValueId& input : node.inputs) input = Declared(input);
  }

  // Such as a bias. Any other f32 operand, such as a residual stream, makes the result f32.
  bool IsWeightVector(ValueId value) const {
    return !active_[value] && !from_integers_[value] &&
           std::ranges::count_if(graph_.shape(value), [](int64_t n) { return n != 1; }) < 2;
  }

  bool StaysNarrow(const Node& node) const {
    return !NeedsRange(node.attrs.As<Expr>()) &&
           std::ranges::none_of(node.outputs, [&](ValueId output) { return wanted_wide_[output]; }) &&
           std::ranges::all_of(node.inputs,
                               [&](ValueId input) { return !IsWide(input) || IsWeightVector(input); });
  }

  // Expressions are computed in f32 whatever their types, so this chooses only how results are stored.
  void LowerExpression(Node& node) {
    if (!ReadsAny(node, lowered_)) {
      // Where the model itself has widened a value, a product can have the original.
      const ValueId source = SourceOfCast(graph_, node);
      if (source != kNoValue && graph_.type(source).dtype == half_ && IsWide(node.outputs[0]))
        casts_[node.outputs[0]] = source;
      return;
    }
    const bool narrow = StaysNarrow(node);
    Expr expr = node.attrs.As<Expr>();
    if (narrow && std::ranges::none_of(node.inputs, [&](ValueId input) { return IsWide(input); }) &&
        std::ranges::count(expr.code, ScalarOp::kCast, &Instr::op) == 0) {
      // Without casts, a ReLU or a sum is still one that patterns know, and gradients can use its result.
      for (Instr& instr : expr.code) instr.dtype = instr.dtype == DType::kF32 ? half_ : instr.dtype;
    } else {
      expr = WithCasts(node, narrow);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) Store(node.outputs[i], expr.code[expr.results[i]].dtype);
    node.attrs.As<Expr>() = std::move(expr);
  }

  Expr WithCasts(const Node& node, bool narrow) const {
    ExprBuilder builder;
    ops::Scalars operands;
    for (const ValueId input : node.inputs) {
      const Scalar stored = builder.Input(static_cast<int>(operands.size()), graph_.type(input).dtype);
      operands.push_back(lowered_[input] ? Cast(stored, DType::kF32) : stored);
    }
    ops::Scalars results = ops::ResultsOf(builder, node, operands);
    for (Scalar& result : results) {
      if (narrow && result.dtype() == DType::kF32) result = Cast(result, half_);
    }
    return builder.Finish(results);
  }

  Graph& graph_;
  DType half_;
  // These four are for the values that the model made.
  std::vector<bool> active_;
  std::vector<bool> from_integers_;
  std::vector<bool> wanted_wide_;
  std::vector<bool> lowered_;
  std::map<ValueId, ValueId> casts_;  // From f32 values to 16-bit ones, and from lowered values to f32.
};

}  // namespace

bool NeedsRange(const Expr& expr) {
  return std::ranges::any_of(expr.results, [&](int result) {
    const ScalarOp op = expr.code[result].op;
    return op == ScalarOp::kExp || op == ScalarOp::kExpm1 || op == ScalarOp::kLog || op == ScalarOp::kPow;
  });
}

ValueId SourceOfCast(const Graph& graph, const Node& node) {
  if (!node.attrs.Has<Expr>() || node.inputs.size() != 1 || node.outputs.size() != 1) return kNoValue;
  const std::vector<Instr>& code = node.attrs.As<Expr>().code;
  const bool casts = code.size() == 2 && code[1].op == ScalarOp::kCast && IsFloat(code[0].dtype) &&
                     IsFloat(code[1].dtype) && graph.shape(node.inputs[0]) == graph.shape(node.outputs[0]);
  return casts ? node.inputs[0] : kNoValue;
}

void LowerPrecision(Graph& graph, const CompileOptions& options) {
  if (options.precision == Precision::kBf16 || options.precision == Precision::kF16) {
    Lowering(graph, options.precision == Precision::kF16 ? DType::kF16 : DType::kBF16).Run();
  } else if (options.precision == Precision::kTf32 && options.target->properties().tf32) {
    const std::vector<bool> from_integers = FindFromIntegers(graph, FindActivations(graph));
    for (Node& node : graph.nodes) {
      if (node.op->precision == PrecisionClass::kLow && !ReadsAny(node, from_integers))
        node.attrs.As<ops::Rounding>().tf32 = true;
    }
  }
}

std::string PrecisionNotice(Precision precision, const Target& target) {
  const Target::Properties& has = target.properties();
  const auto slow = [&](std::string_view name) {
    return absl::StrCat("precision ", name, " runs, but will be slow: this ", has.name, " has no ", name,
                        " instructions, so each product converts its operands to f32");
  };
  if (precision == Precision::kBf16 && !has.native_bf16) return slow("bf16");
  if (precision == Precision::kF16 && !has.native_f16) return slow("f16");
  if (precision == Precision::kTf32 && !has.tf32)
    return absl::StrCat("precision tf32 computes in f32 here: a ", has.name, " has no tf32 instructions");
  if (precision == Precision::kF32 && has.tf32)
    return "precision f32 uses no tensor cores; set `precision: bf16`, or `tf32`, to use them";
  return "";
}

}  // namespace sluice
