#include "scheduler/rewrite/patterns.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "core/ops/build.h"
#include "core/ops/composed.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

bool IsSquare(const Graph& graph, const Node& node) {
  if (node.inputs.size() != 1 || graph.type(node.inputs[0]) != graph.type(node.outputs[0])) return false;
  // A power of 2 is built as this product too.
  const auto square = [](ExprBuilder&, const ops::Scalars& x) { return ops::Scalars{x[0] * x[0]}; };
  return node.attrs.As<Expr>() == ops::Trace(graph, node.inputs, square).expr;
}

// relu(x) squared. Apart, the ReLU's result would have to be stored for the gradient.
void RecognizeSquaredRelu(Rewriter& rewriter, int index) {
  Node square = rewriter.node(index);
  if (!IsSquare(rewriter.graph(), square) || rewriter.SoleReader(square.inputs[0]) != index) return;
  const int relu = rewriter.producer(square.inputs[0]);
  if (!Applies(rewriter, relu, ScalarOp::kRelu, index)) return;
  square.inputs = rewriter.node(relu).inputs;
  const auto formula = [](ExprBuilder&, const ops::Scalars& x) {
    return ops::Scalars{ops::SquaredRelu(x[0])};
  };
  square.attrs.As<Expr>() = ops::Trace(rewriter.graph(), square.inputs, formula).expr;
  Merge(rewriter, relu, index, std::move(square));
}

// Goes back from `value` through the elementwise nodes of one input that only lead to node `index`.
ValueId StartOfChain(const Rewriter& rewriter, ValueId value, int index, std::vector<int>& chain) {
  constexpr size_t kLongest = 8;
  const Graph& graph = rewriter.graph();
  while (rewriter.producer(value) >= 0 && rewriter.SoleReader(value) && chain.size() < kLongest) {
    const Node& node = rewriter.node(rewriter.producer(value));
    if (node.op != &ops::kElementwise || node.inputs.size() != 1 || node.outputs.size() != 1 ||
        graph.type(node.inputs[0]) != graph.type(value) ||
        !RunTogether(node.origin, rewriter.node(index).origin) ||
        node.origin.stage != rewriter.node(index).origin.stage) {
      break;
    }
    // Inside a formula, it would not keep what follows in f32.
    if (NeedsRange(node.attrs.As<Expr>())) break;
    chain.push_back(rewriter.producer(value));
    value = node.inputs[0];
  }
  return value;
}

// f(x) combined with g(x), as SiLU and GELU are exported. As one formula, its gradient needs only x.
void RecognizeActivation(Rewriter& rewriter, int index) {
  Node last = rewriter.node(index);
  if (last.inputs.size() != 2 || !IsFloat(rewriter.graph().type(last.inputs[0]).dtype)) return;
  std::vector<int> chains[2];
  const ValueId x = StartOfChain(rewriter, last.inputs[0], index, chains[0]);
  if (StartOfChain(rewriter, last.inputs[1], index, chains[1]) != x) return;
  const auto formula = [&](ExprBuilder& builder, const ops::Scalars& start) {
    ops::Scalars ends(2, start[0]);
    for (size_t i = 0; i < ends.size(); ++i) {
      for (const int link : std::views::reverse(chains[i]))
        ends[i] = ops::ResultsOf(builder, rewriter.node(link), {ends[i]})[0];
    }
    return ops::ResultsOf(builder, last, ends);
  };
  ops::Traced merged = ops::Trace(rewriter.graph(), {x}, formula);
  last.inputs = std::move(merged.inputs);
  last.attrs.As<Expr>() = std::move(merged.expr);
  rewriter.Replace(index, std::move(last));
  for (const std::vector<int>& chain : chains) {
    for (const int link : chain) rewriter.Erase(link);
  }
}

// The node that makes `value`, if it has this op.
const Node* ProducerOf(const Rewriter& rewriter, ValueId value, const OpDef& op) {
  const int producer = rewriter.producer(value);
  return producer >= 0 && rewriter.node(producer).op == &op ? &rewriter.node(producer) : nullptr;
}

// group_norm(x) * scale + shift, by channel, as it is exported. They go into its weights.
void AbsorbAffine(Rewriter& rewriter, int index) {
  Graph& graph = rewriter.graph();
  Node map = rewriter.node(index);
  if (map.inputs.size() != 2 || map.outputs.size() != 1) return;
  if (ProducerOf(rewriter, map.inputs[1], ops::kGroupNorm) != nullptr)
    std::swap(map.inputs[0], map.inputs[1]);
  const Expr& expr = map.attrs.As<Expr>();
  const ScalarOp op = expr.code.back().op;
  const int producer = rewriter.producer(map.inputs[0]);
  if (expr.code.size() != 3 || (op != ScalarOp::kMul && op != ScalarOp::kAdd) || producer < 0 ||
      rewriter.node(producer).op != &ops::kGroupNorm || rewriter.SoleReader(map.inputs[0]) != index) {
    return;
  }
  Node norm = rewriter.node(producer);
  const Shape image = graph.shape(map.inputs[0]);
  Shape by_channel(image.size() - 1, 1);
  by_channel[0] = image[1];
  if (graph.type(map.inputs[1]) != TensorType{DType::kF32, by_channel}) return;
  rewriter.Bypass(index, rewriter.Insert(index, map.origin.rate, [&] {
    const ValueId term = ops::Reshape(graph, map.inputs[1], {image[1]});
    if (op == ScalarOp::kMul) norm.inputs[1] = ops::Map(graph, op, {norm.inputs[1], term});
    norm.inputs[2] = ops::Map(graph, op, {norm.inputs[2], term});
    return graph.Add(ops::kGroupNorm, norm.inputs, norm.attrs);
  }));
  rewriter.Erase(producer);
}

// reshape(reshape(x))
void MergeReshapes(Rewriter& rewriter, int index) {
  Node outer = rewriter.node(index);
  const ValueId between = outer.inputs[0];
  const Node* inner = ProducerOf(rewriter, between, ops::kReshape);
  if (inner != nullptr) outer.inputs = inner->inputs;
  if (rewriter.graph().shape(outer.inputs[0]) == *outer.attrs.shape()) {
    rewriter.Bypass(index, outer.inputs[0]);
  } else {
    rewriter.Replace(index, std::move(outer));
  }
  // Or later patterns would take it for a reader.
  if (inner != nullptr && rewriter.readers(between).empty()) rewriter.Erase(rewriter.producer(between));
}

// transpose(transpose(x))
void MergeTransposes(Rewriter& rewriter, int index) {
  Node outer = rewriter.node(index);
  Shape order = outer.attrs.As<ops::TransposeAttrs>().order;
  if (const Node* inner = ProducerOf(rewriter, outer.inputs[0], ops::kTranspose)) {
    for (int64_t& axis : order) axis = inner->attrs.As<ops::TransposeAttrs>().order[axis];
    outer.inputs = inner->inputs;
  }
  if (std::ranges::is_sorted(order)) return rewriter.Bypass(index, outer.inputs[0]);
  outer.attrs.As<ops::TransposeAttrs>().order = order;
  rewriter.Replace(index, std::move(outer));
}

// A matmul reads transposed matrices where they lie.
void AbsorbTransposes(Rewriter& rewriter, int index) {
  Node product = rewriter.node(index);
  for (size_t i = 0; i < 2; ++i) {
    const Node* transpose = ProducerOf(rewriter, product.inputs[i], ops::kTranspose);
    if (transpose == nullptr) continue;
    Shape order = transpose->attrs.As<ops::TransposeAttrs>().order;
    std::swap(order.back(), order[order.size() - 2]);
    if (!std::ranges::is_sorted(order)) continue;
    product.inputs[i] = transpose->inputs[0];
    ops::Transposes& transposes = product.attrs.As<ops::Transposes>();
    (i == 0 ? transposes.a : transposes.b) ^= true;
  }
  rewriter.Replace(index, std::move(product));
}

// The terms of the sum that ends at node `index`, through partial sums that nothing else reads.
ValueIds TermsOfSum(const Rewriter& rewriter, int index) {
  ValueIds terms;
  ValueIds open(rewriter.node(index).inputs.rbegin(), rewriter.node(index).inputs.rend());
  while (!open.empty()) {
    const ValueId value = open.back();
    open.pop_back();
    const int add = rewriter.producer(value);
    if (rewriter.SoleReader(value) && Applies(rewriter, add, ScalarOp::kAdd, index)) {
      open.insert(open.end(), rewriter.node(add).inputs.rbegin(), rewriter.node(add).inputs.rend());
    } else {
      terms.push_back(value);
    }
  }
  return terms;
}

// The axis along which these pads' inputs, in this order, fill `shape` exactly.
std::optional<int64_t> TiledAxis(const Graph& graph, const std::vector<const Node*>& pads,
                                 const Shape& shape) {
  const int64_t axis = std::ranges::mismatch(shape, graph.shape(pads[0]->inputs[0])).in1 - shape.begin();
  if (axis == std::ssize(shape)) return std::nullopt;
  int64_t filled = 0;
  for (const Node* pad : pads) {
    Shape part = graph.shape(pad->inputs[0]);
    if (pad->attrs.As<ops::BoxAttrs>().starts[axis] != filled) return std::nullopt;
    filled += std::exchange(part[axis], shape[axis]);
    if (part != shape) return std::nullopt;
  }
  return filled == shape[axis] ? std::optional(axis) : std::nullopt;
}

bool EndsSum(const Rewriter& rewriter, int index) {
  return Applies(rewriter, index, ScalarOp::kAdd, index) &&
         !Applies(rewriter, rewriter.SoleReader(rewriter.node(index).outputs[0]).value_or(-1), ScalarOp::kAdd,
                  index);
}

// pad(a) + pad(b) + ..., the gradient of cutting a tensor into parts, is their concatenation.
void JoinPads(Rewriter& rewriter, int index) {
  if (!EndsSum(rewriter, index)) return;
  const ValueId sum = rewriter.node(index).outputs[0];
  Graph& graph = rewriter.graph();
  std::vector<const Node*> pads;
  ValueIds others;
  for (const ValueId term : TermsOfSum(rewriter, index)) {
    if (const Node* pad = ProducerOf(rewriter, term, ops::kPad)) {
      pads.push_back(pad);
    } else {
      others.push_back(term);
    }
  }
  std::ranges::stable_sort(
      pads, {}, [](const Node* pad) -> const Shape& { return pad->attrs.As<ops::BoxAttrs>().starts; });
  const std::optional<int64_t> axis = pads.empty() ? std::nullopt : TiledAxis(graph, pads, graph.shape(sum));
  if (!axis) return;
  ValueIds parts(pads.size());
  std::ranges::transform(pads, parts.begin(), [](const Node* pad) { return pad->inputs[0]; });
  rewriter.Bypass(index, rewriter.Insert(index, rewriter.node(index).origin.rate, [&] {
    ValueId total = ops::Concat(graph, parts, *axis);
    for (const ValueId other : others) total = ops::Map(graph, ScalarOp::kAdd, {total, other});
    return total;
  }));
}

// The gradient of a weight that many steps share, a1ᵀ b1 + a2ᵀ b2 + ..., is one product of all their rows.
void JoinProducts(Rewriter& rewriter, int index) {
  constexpr size_t kFewest = 4;
  if (!EndsSum(rewriter, index)) return;
  Graph& graph = rewriter.graph();
  const ValueIds terms = TermsOfSum(rewriter, index);
  const Node* first = ProducerOf(rewriter, terms[0], ops::kMatMul);
  if (terms.size() < kFewest || first == nullptr) return;
  const KernelSpec spec = graph.SpecOf(*first);
  const auto [transposes_a, transposes_b] = spec.attrs.As<ops::Transposes>();
  // Otherwise copying the operands would cost more than adding the results.
  if (spec.outputs[0].rank() != 2 || !transposes_a || transposes_b ||
      spec.inputs[0].size() + spec.inputs[1].size() > spec.outputs[0].size())
    return;
  ValueIds operands[2];
  for (const ValueId term : std::views::reverse(terms)) {
    const Node* product = ProducerOf(rewriter, term, ops::kMatMul);
    if (product == nullptr || !rewriter.SoleReader(term) || product->origin.scope != first->origin.scope ||
        product->origin.stage != first->origin.stage || product->attrs != spec.attrs ||
        graph.SpecOf(*product).inputs != spec.inputs)
      return;
    for (const size_t i : {0, 1}) operands[i].push_back(product->inputs[i]);
  }
  rewriter.Bypass(index, rewriter.Insert(index, rewriter.node(index).origin.rate, [&] {
    ValueIds rows;
    for (const ValueIds& parts : operands) {
      const Shape shape = graph.shape(parts[0]);
      rows.push_back(
          ops::Reshape(graph, ops::Stack(graph, parts, 0), {std::ssize(parts) * shape[0], shape[1]}));
    }
    return graph.Add(ops::kMatMul, rows, spec.attrs);
  }));
}

void Recognize(Graph& graph, std::span<const Pattern> patterns) {
  ApplyPatterns(graph, patterns);
  RemoveDeadCode(graph);
}

constexpr Pattern kModelPatterns[] = {
    {&ops::kElementwise, RecognizeSquaredRelu}, {&ops::kElementwise, RecognizeActivation},
    {&ops::kElementwise, AbsorbAffine},         {&ops::kReshape, MergeReshapes},
    {&ops::kTranspose, MergeTransposes},        {&ops::kMatMul, AbsorbTransposes},
};

constexpr Pattern kGradientPatterns[] = {{&ops::kElementwise, JoinPads}, {&ops::kElementwise, JoinProducts}};

}  // namespace

bool Applies(const Rewriter& rewriter, int neighbour, ScalarOp op, int index) {
  return neighbour >= 0 && ops::SoleScalarOp(rewriter.graph(), rewriter.node(neighbour)) == op &&
         rewriter.node(neighbour).origin.rate == rewriter.node(index).origin.rate;
}

void Merge(Rewriter& rewriter, int neighbour, int index, Node merged) {
  rewriter.Erase(neighbour);
  rewriter.Replace(index, std::move(merged));
}

void ApplyPatterns(Graph& graph, std::span<const Pattern> patterns) {
  Rewriter rewriter(graph);
  ApplyPatterns(rewriter, patterns);
  rewriter.Finish();
}

void ApplyPatterns(Rewriter& rewriter, std::span<const Pattern> patterns) {
  for (int index = 0; index < std::ssize(rewriter.graph().nodes); ++index) {
    for (const Pattern& pattern : patterns) {
      if (rewriter.node(index).op == pattern.op) pattern.apply(rewriter, index);
    }
  }
}

void RecognizePatterns(Graph& graph) { Recognize(graph, kModelPatterns); }

void RecognizeGradientPatterns(Graph& graph) { Recognize(graph, kGradientPatterns); }

}  // namespace sluice
