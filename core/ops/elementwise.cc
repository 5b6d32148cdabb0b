#include <algorithm>
#include <map>
#include <numbers>
#include <numeric>
#include <ranges>
#include <set>

#include "absl/strings/str_join.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferElementwise(const KernelSpec& spec) {
  const auto& [expr, shape] = spec.attrs.As<ElementwiseAttrs>();
  std::vector<DType> dtypes;
  for (const TensorType& input : spec.inputs) {
    if (!BroadcastsTo(input.shape, shape)) {
      const auto print = [](std::string* out, const TensorType& type) { out->append(ToString(type.shape)); };
      return Invalid(NameOf(expr.code.back().op), " cannot broadcast ",
                     absl::StrJoin(spec.inputs, " and ", print),
                     " to one shape: counting from the last axis, sizes must be equal or 1");
    }
    dtypes.push_back(input.dtype);
  }
  RETURN_IF_ERROR(CheckTypes(expr, dtypes));
  Types outputs;
  for (const int result : expr.results) outputs.push_back({expr.code[result].dtype, shape});
  return outputs;
}

// The gradient of argument `arg` of y = op(x...), given dy. Formulas prefer y to x, so that x can be freed.
std::optional<Scalar> Derivative(ScalarOp op, int arg, const Scalars& x, Scalar y, Scalar dy) {
  const Scalar zero = dy.Like(0);
  const auto share_ties = [&](Scalar loses) {
    return Select(loses, zero, Select(x[0] == x[1], dy * 0.5, dy));
  };
  switch (op) {
    case ScalarOp::kAdd:
      return dy;
    case ScalarOp::kSub:
      return arg == 0 ? dy : -dy;
    case ScalarOp::kMul:
      return dy * x[1 - arg];
    case ScalarOp::kDiv:
      return arg == 0 ? dy / x[1] : -(dy * y / x[1]);
    case ScalarOp::kMax:
      return share_ties(x[arg] < x[1 - arg]);
    case ScalarOp::kMin:
      return share_ties(x[1 - arg] < x[arg]);
    case ScalarOp::kRem:
      return arg == 0 ? dy : -(dy * (x[0] - y) / x[1]);
    case ScalarOp::kErf:
      return dy * std::numbers::inv_sqrtpi * 2 * Apply(ScalarOp::kExp, -(x[0] * x[0]));
    case ScalarOp::kLogistic:
      return dy * (y * (1 - y));
    case ScalarOp::kNormalCdf:
      return dy * (std::numbers::inv_sqrtpi / std::numbers::sqrt2) *
             Apply(ScalarOp::kExp, x[0] * x[0] * -0.5);
    case ScalarOp::kNeg:
      return -dy;
    case ScalarOp::kAbs:
      return Select(x[0] < 0, -dy, Select(0 < x[0], dy, zero));
    case ScalarOp::kExp:
      return dy * y;
    case ScalarOp::kLog1p:
      return dy / (1 + x[0]);
    case ScalarOp::kAtan:
      return dy / (1 + x[0] * x[0]);
    case ScalarOp::kExpm1:
      return dy * (y + 1);
    case ScalarOp::kLog:
      return dy / x[0];
    case ScalarOp::kSqrt:
      return dy / (y * 2);
    case ScalarOp::kPow:
      if (arg == 0) return Select(x[1] == 0, zero, dy * x[1] * Apply(ScalarOp::kPow, x[0], x[1] - 1));
      return Select(x[0] == 0, zero, dy * y * Apply(ScalarOp::kLog, x[0]));
    case ScalarOp::kSin:
      return dy * Apply(ScalarOp::kCos, x[0]);
    case ScalarOp::kCos:
      return -(dy * Apply(ScalarOp::kSin, x[0]));
    case ScalarOp::kTanh:
      return dy * (1 - y * y);
    case ScalarOp::kRelu:
      return Apply(ScalarOp::kReluGrad, dy, y);
    case ScalarOp::kReluGrad:
      return arg == 0 ? std::optional(Apply(ScalarOp::kReluGrad, dy, x[1])) : std::nullopt;
    case ScalarOp::kSelect:
      return arg == 1 ? Select(x[0], dy, zero) : Select(x[0], zero, dy);
    case ScalarOp::kCast:
      return Cast(dy, x[0].dtype());
    case ScalarOp::kInput:
    case ScalarOp::kConstant:
    case ScalarOp::kLess:
    case ScalarOp::kLessEqual:
    case ScalarOp::kEqual:
    case ScalarOp::kFloor:
      break;
  }
  return std::nullopt;
}

// Reverse-mode differentiation of `expr` for one of its inputs.
Scalar Differentiate(ExprBuilder& builder, const Expr& expr, const Scalars& inputs, const Scalars& outputs,
                     const std::vector<std::optional<Scalar>>& output_grads, int input) {
  Scalars values = builder.Inline(expr, inputs);
  std::vector<std::optional<Scalar>> grads(expr.code.size());
  const auto accumulate = [](std::optional<Scalar>& sum, const std::optional<Scalar>& term) {
    if (term) sum = sum ? *sum + *term : *term;
  };
  for (size_t k = 0; k < outputs.size(); ++k) {
    values[expr.results[k]] = outputs[k];
    accumulate(grads[expr.results[k]], output_grads[k]);
  }
  std::optional<Scalar> result;
  for (size_t index = expr.code.size(); index-- > 0;) {
    const Instr& instr = expr.code[index];
    const std::optional<Scalar> grad = grads[index];
    if (!grad) continue;
    if (instr.op == ScalarOp::kInput && instr.args[0] == input) accumulate(result, grad);
    Scalars args(ArityOf(instr.op));
    for (size_t i = 0; i < args.size(); ++i) args[i] = values[instr.args[i]];
    for (int i = 0; i < ArityOf(instr.op); ++i) {
      if (IsFloat(args[i].dtype()))
        accumulate(grads[instr.args[i]], Derivative(instr.op, i, args, values[index], *grad));
    }
  }
  return result.value_or(inputs[input].Like(0));
}

ValueIds ElementwiseGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  // The gradients come first, so that a formula such as relu_grad(dy, y) keeps its operands in order.
  ValueIds operands = request.output_grads;
  std::erase(operands, kNoValue);
  const auto given = static_cast<std::ptrdiff_t>(operands.size());
  operands.insert(operands.end(), node.inputs.begin(), node.inputs.end());
  operands.insert(operands.end(), node.outputs.begin(), node.outputs.end());

  // Apart, each can be fused with its reader. But those of a cell's many gates would each repeat the formula.
  constexpr int64_t kFewestTogether = 4;
  const bool together = std::ranges::count(request.wanted, true) >= kFewestTogether;
  std::vector<std::vector<int>> groups;
  for (int input = 0; input < std::ssize(node.inputs); ++input) {
    if (request.wanted[input])
      (together && !groups.empty() ? groups.back() : groups.emplace_back()).push_back(input);
  }
  ValueIds grads(node.inputs.size(), kNoValue);
  for (const std::vector<int>& group : groups) {
    const auto formula = [&](ExprBuilder& builder, const Scalars& all) {
      std::vector<std::optional<Scalar>> output_grads;
      auto next = all.begin();
      for (const ValueId grad : request.output_grads) {
        output_grads.push_back(grad == kNoValue ? std::nullopt : std::optional(*next++));
      }
      const auto outputs = all.end() - std::ssize(node.outputs);
      Scalars results;
      for (const int input : group) {
        results.push_back(Differentiate(builder, node.attrs.As<Expr>(), {all.begin() + given, outputs},
                                        {outputs, all.end()}, output_grads, input));
      }
      return results;
    };
    const ValueIds whole = MapMany(graph, operands, formula, *node.attrs.shape());
    for (size_t i = 0; i < group.size(); ++i)
      grads[group[i]] = SumTo(graph, whole[i], graph.shape(node.inputs[group[i]]));
  }
  return grads;
}

// Whether summing the results over ranks equals computing them from the sums of the Partial inputs.
bool IsLinear(const Expr& expr, const std::vector<Placement>& inputs) {
  std::vector<bool> partial;
  for (const Instr& instr : expr.code) {
    const auto arg = [&](int i) { return i < ArityOf(instr.op) && partial[instr.args[i]]; };
    const bool reads_partial = arg(0) || arg(1) || arg(2);
    const bool sum = (instr.op == ScalarOp::kAdd || instr.op == ScalarOp::kSub) && arg(0) && arg(1);
    const bool scaling = instr.op == ScalarOp::kNeg || (instr.op == ScalarOp::kMul && arg(0) != arg(1)) ||
                         (instr.op == ScalarOp::kDiv && !arg(1) && IsFloat(instr.dtype));
    // Summing after a cast to f32 is only more exact.
    const bool widening =
        instr.op == ScalarOp::kCast && instr.dtype == DType::kF32 && IsFloat(expr.code[instr.args[0]].dtype);
    if (reads_partial && !sum && !scaling && !widening) return false;
    partial.push_back(instr.op == ScalarOp::kInput ? inputs[instr.args[0]].partial() : reads_partial);
  }
  return std::ranges::all_of(expr.results, [&](int result) { return partial[result]; });
}

Signatures ElementwiseShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const TensorType& output = spec.outputs[0];
  Signatures signatures;
  for (int64_t dim = 0; dim < output.rank(); ++dim) {
    Signature& signature = signatures.emplace_back();
    for (const TensorType& input : spec.inputs) {
      const int64_t own = dim - (output.rank() - input.rank());
      signature.inputs.push_back(own >= 0 && input.shape[own] == output.shape[dim] ? Placement::Split(own)
                                                                                   : kBroadcast);
    }
    signature.outputs.assign(spec.outputs.size(), Placement::Split(dim));
  }
  const auto offer_partial = [&](const std::vector<Placement>& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      // Broadcasting a partial sum would only make its all-reduce larger.
      if (inputs[i].partial() && spec.inputs[i].size() != output.size()) return;
    }
    if (IsLinear(spec.attrs.As<Expr>(), inputs))
      signatures.push_back({inputs, {spec.outputs.size(), kPartial}});
  };
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    std::vector<Placement> inputs(spec.inputs.size(), kBroadcast);
    inputs[i] = kPartial;
    offer_partial(inputs);
  }
  if (spec.inputs.size() > 1) offer_partial({spec.inputs.size(), kPartial});
  return signatures;
}

// Follows the full-size inputs. Where they differ, row-major yields: it is only ever a default.
void ElementwiseLayouts(KernelSpec& spec, const Target& /*target*/) {
  const auto leader = std::ranges::find_if(spec.inputs, [&](const TensorType& input) {
    return input.shape == spec.outputs[0].shape && !input.layout.row_major();
  });
  for (TensorType& output : spec.outputs)
    output.layout = leader == spec.inputs.end() ? Layout() : leader->layout;
}

std::vector<InPlace> AnyOverAny(const KernelSpec& spec) {
  std::vector<InPlace> pairs;
  for (size_t output = 0; output < spec.outputs.size(); ++output) {
    for (size_t input = 0; input < spec.inputs.size(); ++input) {
      if (spec.inputs[input] == spec.outputs[output]) pairs.push_back({output, input});
    }
  }
  return pairs;
}

Streams AllThatLieAlike(const KernelSpec& spec) {
  Streams streams;
  const TensorType& y = spec.outputs[0];
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    if (spec.inputs[i].shape == y.shape && spec.inputs[i].SameOrderAs(y.layout)) streams.inputs.push_back(i);
  }
  for (size_t i = 0; i < spec.outputs.size(); ++i) streams.outputs.push_back(i);
  return streams;
}

Shape BroadcastShape(const Graph& graph, const ValueIds& inputs) {
  Shape result;
  for (const ValueId input : inputs) {
    const Shape shape = graph.shape(input);
    if (shape.size() > result.size()) result.insert(result.begin(), shape.size() - result.size(), 1);
    std::transform(shape.rbegin(), shape.rend(), result.rbegin(), result.rbegin(),
                   [](int64_t size, int64_t so_far) { return so_far == 1 ? size : so_far; });
  }
  return result;
}

}  // namespace

const OpDef kElementwise{.name = "elementwise",
                         .attrs = &kAttrsType<ElementwiseAttrs>,
                         .precision = PrecisionClass::kAny,
                         .infer = InferElementwise,
                         .gradient = ElementwiseGradient,
                         .signatures = ElementwiseShardings,
                         .layouts = ElementwiseLayouts,
                         .in_place = AnyOverAny,
                         .streams = AllThatLieAlike};

bool BroadcastsTo(const Shape& from, const Shape& to) {
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(),
                                                [](int64_t a, int64_t b) { return a == b || a == 1; });
}

Traced Trace(const Graph& graph, const ValueIds& inputs, const Formula& formula) {
  ExprBuilder builder;
  Scalars scalars;
  for (const ValueId input : inputs) {
    const auto first = static_cast<int>(std::ranges::find(inputs, input) - inputs.begin());
    scalars.push_back(builder.Input(first, graph.type(input).dtype));
  }
  Expr expr = builder.Finish(formula(builder, scalars));
  ValueIds read;
  for (Instr& instr : expr.code) {
    if (instr.op != ScalarOp::kInput) continue;
    read.push_back(inputs[instr.args[0]]);
    instr.args[0] = static_cast<int>(read.size() - 1);
  }
  return {std::move(expr), std::move(read)};
}

ValueIds MapMany(Graph& graph, const ValueIds& inputs, const Formula& formula,
                 const std::optional<Shape>& shape) {
  const Traced traced = Trace(graph, inputs, formula);
  return graph.Add(kElementwise, traced.inputs,
                   ElementwiseAttrs{traced.expr, shape ? *shape : BroadcastShape(graph, inputs)},
                   traced.expr.results.size());
}

Scalars ResultsOf(ExprBuilder& builder, const Node& node, const Scalars& operands) {
  const Scalars values = builder.Inline(node.attrs.As<Expr>(), operands);
  Scalars results;
  for (const int result : node.attrs.As<Expr>().results) results.push_back(values[result]);
  return results;
}

ValueIds AsOneNode(Graph& graph, size_t first, const ValueIds& results,
                   const std::function<bool(const Node&)>& joins) {
  std::vector<const Node*> steps;
  std::set<ValueId> leaves(results.begin(), results.end());
  for (const Node& node : graph.nodes | std::views::drop(first) | std::views::reverse) {
    if (std::ranges::none_of(node.outputs, [&](ValueId output) { return leaves.contains(output); })) continue;
    // A narrow integer wraps only when it is stored.
    const DType dtype = graph.type(node.outputs[0]).dtype;
    if (!joins(node) || node.op != &kElementwise || dtype == DType::kU8 || dtype == DType::kI32) continue;
    for (const ValueId output : node.outputs) leaves.erase(output);
    leaves.insert(node.inputs.begin(), node.inputs.end());
    steps.push_back(&node);
  }
  if (steps.size() < 2) return results;

  // In the order of their use, so that the same steps on other tensors give the same expression.
  std::ranges::reverse(steps);
  ValueIds inputs;
  for (const Node* step : steps)
    std::ranges::copy_if(step->inputs, std::back_inserter(inputs),
                         [&](ValueId input) { return leaves.erase(input) > 0; });
  inputs.insert(inputs.end(), leaves.begin(), leaves.end());
  const auto formula = [&](ExprBuilder& builder, const Scalars& x) {
    std::map<ValueId, Scalar> known;
    for (size_t i = 0; i < inputs.size(); ++i) known[inputs[i]] = x[i];
    const auto scalars_of = [&](const ValueIds& values) {
      Scalars scalars;
      for (const ValueId value : values) scalars.push_back(known.at(value));
      return scalars;
    };
    for (const Node* step : steps) {
      const Scalars values = ResultsOf(builder, *step, scalars_of(step->inputs));
      for (size_t i = 0; i < values.size(); ++i) known[step->outputs[i]] = values[i];
    }
    return scalars_of(results);
  };
  return MapMany(graph, inputs, formula, graph.shape(results[0]));
}

ValueId Map(Graph& graph, const ValueIds& inputs, const std::function<Scalar(const Scalars&)>& formula) {
  return MapMany(graph, inputs, [&](ExprBuilder&, const Scalars& x) { return Scalars{formula(x)}; })[0];
}

ValueId Map(Graph& graph, ScalarOp op, const ValueIds& inputs) {
  return Map(graph, inputs, [&](const Scalars& x) { return x[0].builder->Apply(op, x); });
}

Scalar Gelu(Scalar x, bool approximate) {
  if (!approximate) return x * Apply(ScalarOp::kNormalCdf, x);
  // (1 + tanh(u)) / 2 is logistic(2 u).
  const double slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Logistic(x * (slope + slope * 0.044715 * (x * x)));
}

Shape AxisRange(int64_t from, int64_t to) {
  Shape axes(std::max<int64_t>(to - from, 0));
  std::iota(axes.begin(), axes.end(), from);
  return axes;
}

ValueId Convert(Graph& graph, ValueId x, DType dtype) {
  if (graph.type(x).dtype == dtype) return x;
  return Map(graph, {x}, [&](const Scalars& in) { return Cast(in[0], dtype); });
}

ValueId Fill(Graph& graph, const Shape& shape, DType dtype, double value) {
  const auto formula = [&](ExprBuilder& builder, const Scalars&) {
    return Scalars{builder.Constant(value, dtype)};
  };
  return MapMany(graph, {}, formula, shape)[0];
}

ValueId BroadcastTo(Graph& graph, ValueId x, const Shape& shape) {
  return MapMany(graph, {x}, [](ExprBuilder&, const Scalars& same) { return same; }, shape)[0];
}

ValueId Copy(Graph& graph, ValueId x, const Layout& layout) {
  const ValueId copy = BroadcastTo(graph, x, graph.shape(x));
  if (copy == kNoValue) return copy;
  graph.info(copy).type.layout = layout;
  graph.info(copy).sharding = graph.info(x).sharding;
  return copy;
}

std::optional<ScalarOp> SoleScalarOp(const Graph& graph, const Node& node) {
  if (node.op != &kElementwise || node.outputs.size() != 1 || node.inputs.empty()) return std::nullopt;
  for (const ValueId input : node.inputs) {
    if (graph.info(input).type != graph.info(node.outputs[0]).type) return std::nullopt;
  }
  const Expr& expr = node.attrs.As<Expr>();
  const Instr& result = expr.code[expr.results[0]];
  if (result.op == ScalarOp::kInput) return result.op;
  if (ArityOf(result.op) != std::ssize(node.inputs)) return std::nullopt;
  for (int i = 0; i < ArityOf(result.op); ++i) {
    const Instr& arg = expr.code[result.args[i]];
    const bool commutes = result.op == ScalarOp::kAdd || result.op == ScalarOp::kMul;
    if (arg.op != ScalarOp::kInput || (arg.args[0] != i && !commutes)) return std::nullopt;
  }
  return result.op;
}

}  // namespace sluice::ops
