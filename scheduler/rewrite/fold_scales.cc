// scale * product(x, w) + shift is product(x, scale * w) + shift, and the new weights are computed once.
#include <algorithm>
#include <map>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/rewrite/channels.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/patterns.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

using ops::Scalars;

// slope * y + offset, where y is the product.
struct Line {
  Scalar slope;
  Scalar offset;
};

// The slope of an instruction from those of its arguments, of which at least one has one. Nothing if it is
// not affine.
std::optional<Scalar> SlopeOf(const Instr& instr, const Scalars& values,
                              const std::vector<std::optional<Scalar>>& slopes) {
  const std::optional<Scalar> a = slopes[instr.args[0]];
  const std::optional<Scalar> b = ArityOf(instr.op) > 1 ? slopes[instr.args[1]] : std::nullopt;
  if (instr.op == ScalarOp::kNeg) return -*a;
  if (instr.op == ScalarOp::kAdd) return a && b ? *a + *b : a ? *a : *b;
  if (instr.op == ScalarOp::kSub) return a && b ? *a - *b : a ? *a : -*b;
  if (instr.op == ScalarOp::kMul && !(a && b))
    return a ? *a * values[instr.args[1]] : *b * values[instr.args[0]];
  if (instr.op == ScalarOp::kDiv && !b) return *a / values[instr.args[1]];
  return std::nullopt;
}

// An elementwise node that reads `value`, which is affine in the product.
struct Link {
  int index = 0;
  Node node;
  ValueId value = kNoValue;
};

// The same formula with all its floats in f32.
Expr Widened(const Expr& expr) {
  ExprBuilder builder;
  Scalars values;
  for (const Instr& instr : expr.code) {
    const DType dtype = IsFloat(instr.dtype) ? DType::kF32 : instr.dtype;
    Scalars args;
    for (int i = 0; i < ArityOf(instr.op); ++i) args.push_back(values[instr.args[i]]);
    values.push_back(instr.op == ScalarOp::kInput      ? builder.Input(instr.args[0], dtype)
                     : instr.op == ScalarOp::kConstant ? builder.Constant(instr.constant, dtype)
                     : instr.op == ScalarOp::kCast     ? builder.Cast(args[0], dtype)
                                                       : builder.Apply(instr.op, args));
  }
  return builder.Finish({values[expr.results[0]]});
}

// The link's result, if that is affine too. `coefficient` gives its other operands.
std::optional<Line> Extend(const Line& line, const Link& link,
                           const std::function<Scalar(ValueId)>& coefficient) {
  Scalars inputs;
  for (const ValueId input : link.node.inputs) {
    const Scalar operand = input == link.value ? line.offset : coefficient(input);
    inputs.push_back(IsFloat(operand.dtype()) ? Cast(operand, DType::kF32) : operand);
  }
  const Expr& expr = link.node.attrs.As<Expr>();
  const Scalars values = line.offset.builder->Inline(expr, inputs);
  std::vector<std::optional<Scalar>> slopes(expr.code.size());
  for (size_t i = 0; i < slopes.size(); ++i) {
    const Instr& instr = expr.code[i];
    if (instr.op == ScalarOp::kInput && link.node.inputs[instr.args[0]] == link.value) slopes[i] = line.slope;
    if (std::none_of(instr.args.begin(), instr.args.begin() + ArityOf(instr.op),
                     [&](int arg) { return slopes[arg].has_value(); })) {
      continue;
    }
    slopes[i] = SlopeOf(instr, values, slopes);
    if (!slopes[i]) return std::nullopt;
  }
  const int result = expr.results[0];
  if (!slopes[result]) return std::nullopt;
  return Line{*slopes[result], values[result]};
}

Line Identity(ExprBuilder& builder) {
  return {builder.Constant(1, DType::kF32), builder.Constant(0, DType::kF32)};
}

// The affine nodes with constant coefficients for each channel that follow a product.
struct Chain {
  std::vector<Link> links;
  Shape vector_shape;  // For the last link.
  bool scales = false;
};

Chain FindChain(const Rewriter& rewriter, ChannelTrail trail) {
  Chain chain;
  ExprBuilder builder;
  Line line = Identity(builder);
  while (const std::optional<int> index = trail.NextMap()) {
    Link link{*index, rewriter.node(*index), trail.value()};
    if (rewriter.graph().type(link.value).dtype != DType::kF32)
      link.node.attrs.As<Expr>() = Widened(link.node.attrs.As<Expr>());
    const auto fits = [&](ValueId input) {
      return input == link.value || (rewriter.IsConstant(input) && trail.IsPerChannel(input));
    };
    if (!std::ranges::all_of(link.node.inputs, fits)) break;
    const std::optional<Line> next = Extend(
        line, link, [&](ValueId input) { return builder.Input(input, rewriter.graph().type(input).dtype); });
    if (!next) break;
    chain.scales |= next->slope.index != line.slope.index;
    chain.links.push_back(std::move(link));
    chain.vector_shape = trail.VectorShape();
    line = *next;
    trail.Pass(*index);
  }
  return chain;
}

// One part of the whole chain's line, as a vector.
ValueId Compose(Graph& graph, const Chain& chain, int64_t channels, Scalar Line::* part) {
  ValueIds vectors;
  std::map<ValueId, size_t> positions;
  for (const Link& link : chain.links) {
    for (const ValueId input : link.node.inputs) {
      if (input != link.value && positions.try_emplace(input, vectors.size()).second)
        vectors.push_back(ops::Reshape(graph, input, {graph.type(input).size()}));
    }
  }
  const auto formula = [&](ExprBuilder& builder, const Scalars& x) {
    Line line = Identity(builder);
    for (const Link& link : chain.links)
      line = *Extend(line, link, [&](ValueId input) { return x[positions.at(input)]; });
    return Scalars{line.*part};
  };
  return ops::MapMany(graph, vectors, formula, Shape{channels})[0];
}

// Shapes a vector of output channels so that it broadcasts along a product's weights.
using Spread = ValueId(Graph& graph, const Node& product, ValueId vector);

ValueId AlongFilters(Graph& graph, const Node& /*conv*/, ValueId vector) {
  return ops::Reshape(graph, vector, {graph.type(vector).size(), 1, 1, 1});
}

// The weights are [C,O/groups,KH,KW], and each group of their rows has output channels of its own.
ValueId AlongTransposedFilters(Graph& graph, const Node& conv, ValueId vector) {
  const Shape w = graph.shape(conv.inputs[1]);
  const int64_t groups = conv.attrs.As<ops::ConvAttrs>().groups;
  vector =
      ops::BroadcastTo(graph, ops::Reshape(graph, vector, {groups, 1, w[1]}), {groups, w[0] / groups, w[1]});
  return ops::Reshape(graph, vector, {w[0], w[1], 1, 1});
}

ValueId AlongColumns(Graph& graph, const Node& matmul, ValueId vector) {
  if (!matmul.attrs.As<ops::Transposes>().b) return vector;
  return ops::Reshape(graph, vector, {graph.type(vector).size(), 1});
}

template <Spread* kSpread>
void FoldInto(Rewriter& rewriter, int index) {
  Graph& graph = rewriter.graph();
  Node product = rewriter.node(index);
  const std::optional<ChannelTrail> trail = ChannelTrail::From(rewriter, index);
  if (!trail || product.origin.rate == Rate::kOnce || !rewriter.IsConstant(product.inputs[1])) return;
  const DType dtype = graph.type(product.inputs[1]).dtype;
  // Scaled after they were rounded, 16-bit weights would be rounded twice.
  const int maker = rewriter.producer(product.inputs[1]);
  const ValueId weights =
      dtype == DType::kF32 || maker < 0 ? product.inputs[1] : SourceOfCast(graph, rewriter.node(maker));
  if (weights == kNoValue || graph.type(weights).dtype != DType::kF32) return;
  const Chain chain = FindChain(rewriter, *trail);
  if (!chain.scales) return;

  product.inputs[1] = rewriter.Insert(index, Rate::kOnce, [&] {
    const ValueId scale = kSpread(graph, product, Compose(graph, chain, trail->channels(), &Line::slope));
    return ops::Map(graph, {weights, scale}, [&](const Scalars& x) { return Cast(x[0] * x[1], dtype); });
  });
  rewriter.Replace(index, std::move(product));
  const Link& last = chain.links.back();
  const ValueId shift = rewriter.Insert(last.index, Rate::kOnce, [&] {
    return ops::Reshape(graph, Compose(graph, chain, trail->channels(), &Line::offset), chain.vector_shape);
  });
  rewriter.Bypass(last.index, rewriter.Insert(last.index, Rate::kStep, [&] {
    return ops::Map(graph, {last.value, shift},
                    [](const Scalars& x) { return Cast(Cast(x[0], DType::kF32) + x[1], x[0].dtype()); });
  }));
  // From the end, so that each link still reads the value that it was found with.
  for (size_t i = chain.links.size() - 1; i-- > 0;)
    rewriter.Bypass(chain.links[i].index, chain.links[i].value);
}

constexpr Pattern kPatterns[] = {
    {&ops::kConv, FoldInto<AlongFilters>},
    {&ops::kConvGradInput, FoldInto<AlongTransposedFilters>},
    {&ops::kMatMul, FoldInto<AlongColumns>},
};

}  // namespace

void FoldScales(Graph& graph) { ApplyPatterns(graph, kPatterns); }

}  // namespace sluice
