// A cast, sum or slice next to a kernel is a pass over memory that the kernel can spare, by reading and
// writing where its neighbour would. No node moves past a later one, so ranks keep their order of
// collectives.
#include <algorithm>
#include <ranges>

#include "core/ops/attention.h"
#include "core/ops/build.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/rewrite/patterns.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

// The first value that has this one's memory.
ValueId BeforeViews(const Rewriter& rewriter, ValueId value) {
  while (rewriter.producer(value) >= 0 && rewriter.node(rewriter.producer(value)).op->kind == OpKind::kView)
    value = rewriter.node(rewriter.producer(value)).inputs[0];
  return value;
}

// The node that writes this value's memory, if it has this op.
std::optional<int> WriterOf(const Rewriter& rewriter, ValueId value, const OpDef& op) {
  const int writer = rewriter.producer(BeforeViews(rewriter, value));
  return writer >= 0 && rewriter.node(writer).op == &op ? std::optional(writer) : std::nullopt;
}

std::set<int> ReadersPastViews(const Rewriter& rewriter, ValueId value) {
  std::set<int> readers;
  for (const int reader : rewriter.readers(value)) {
    if (reader != Graph::kResult && rewriter.node(reader).op->kind == OpKind::kView) {
      readers.merge(ReadersPastViews(rewriter, rewriter.node(reader).outputs[0]));
    } else {
      readers.insert(reader);
    }
  }
  return readers;
}

bool AreRowMajor(const Graph& graph, const ValueIds& values) {
  return std::ranges::all_of(values, [&](ValueId value) { return graph.type(value).layout.row_major(); });
}

// Whether node `other` runs together with node `index`, on row-major operands.
bool IsNeighbour(const Rewriter& rewriter, int other, int index) {
  if (other == Graph::kResult) return false;
  const Node& node = rewriter.node(other);
  return RunTogether(node.origin, rewriter.node(index).origin) &&
         AreRowMajor(rewriter.graph(), node.inputs) && AreRowMajor(rewriter.graph(), node.outputs);
}

// The neighbour that alone reads an output of node `index`, if it has this op.
std::optional<int> OnlyReader(const Rewriter& rewriter, int index, size_t output, const OpDef& op) {
  const std::set<int> readers = ReadersPastViews(rewriter, rewriter.node(index).outputs[output]);
  if (readers.size() != 1 || !IsNeighbour(rewriter, *readers.begin(), index)) return std::nullopt;
  return rewriter.node(*readers.begin()).op == &op ? std::optional(*readers.begin()) : std::nullopt;
}

// A view for node `index` to read, which is made as often as the value is.
ValueId Reshaped(Rewriter& rewriter, int index, ValueId value, const Shape& shape) {
  return rewriter.Insert(
      index, rewriter.IsConstant(value) ? Rate::kOnce : rewriter.node(index).origin.rate,
      [&] { return rewriter.graph().Add(ops::kReshape, {value}, ops::ReshapeAttrs{shape}); });
}

// Erases node `index`. Its result becomes a view of a new value, which is returned for another node to make.
ValueId TakeOver(Rewriter& rewriter, int index, const Shape& shape) {
  Graph& graph = rewriter.graph();
  const TensorType result = graph.type(rewriter.node(index).outputs[0]);
  ValueId made = kNoValue;
  rewriter.Bypass(index, rewriter.Insert(index, rewriter.node(index).origin.rate, [&] {
    made = graph.NewValue({result.dtype, shape});
    return graph.Add(ops::kReshape, {made}, ops::ReshapeAttrs{result.shape});
  }));
  return made;
}

// ---- Layer norm, in mixed precision

bool IsWide(const Graph& graph, ValueId value) { return graph.type(value).dtype == DType::kF32; }

bool IsNarrowing(const Graph& graph, const Node& node) {
  return SourceOfCast(graph, node) != kNoValue && IsWide(graph, node.inputs[0]) &&
         !IsWide(graph, node.outputs[0]);
}

// Returns the output that takes the place of the cast's.
ValueId TakeCast(Rewriter& rewriter, int cast, Node& norm) {
  const ValueId narrow = TakeOver(rewriter, cast, rewriter.graph().shape(norm.outputs[0]));
  norm.attrs.As<ops::RowNormAttrs>().narrow = rewriter.graph().type(narrow).dtype;
  return narrow;
}

void NarrowResult(Rewriter& rewriter, int index) {
  const std::optional<int> cast = OnlyReader(rewriter, index, 0, ops::kElementwise);
  if (!cast || !IsNarrowing(rewriter.graph(), rewriter.node(*cast))) return;
  Node norm = rewriter.node(index);
  norm.outputs[0] = TakeCast(rewriter, *cast, norm);
  rewriter.Replace(index, std::move(norm));
}

// The product that makes dy need not widen it.
void ReadNarrowGradient(Rewriter& rewriter, int index) {
  Graph& graph = rewriter.graph();
  Node norm = rewriter.node(index);
  const std::optional<int> writer = WriterOf(rewriter, norm.inputs[0], ops::kMatMul);
  if (!writer || OnlyReader(rewriter, *writer, 0, ops::kRowNormGrad) != index ||
      std::ranges::count(norm.inputs, norm.inputs[0]) > 1) {
    return;
  }
  Node product = rewriter.node(*writer);
  if (product.inputs.size() != 2 || product.outputs.size() != 1 ||
      !product.attrs.As<ops::Rounding>().f32_result)
    return;
  product.attrs.As<ops::Rounding>().f32_result = false;
  const Shape shape = graph.shape(norm.inputs[0]);
  norm.inputs[0] = rewriter.Insert(index, norm.origin.rate, [&] {
    product.outputs[0] =
        graph.NewValue({graph.type(product.inputs[0]).dtype, graph.shape(product.outputs[0])});
    return graph.Add(ops::kReshape, {product.outputs[0]}, ops::ReshapeAttrs{shape});
  });
  rewriter.Replace(*writer, std::move(product));
  rewriter.Replace(index, std::move(norm));
}

// dx + the gradient that went round the norm
void AddOtherPath(Rewriter& rewriter, int index) {
  const Graph& graph = rewriter.graph();
  Node norm = rewriter.node(index);
  const ValueId dx = norm.outputs[0];
  const std::optional<int> add = rewriter.SoleReader(dx);
  if (!add || !IsWide(graph, dx) || !IsNeighbour(rewriter, *add, index) ||
      ops::SoleScalarOp(graph, rewriter.node(*add)) != ScalarOp::kAdd) {
    return;
  }
  const ValueIds& terms = rewriter.node(*add).inputs;
  const ValueId other = terms[terms[0] == dx ? 1 : 0];
  if (rewriter.producer(other) >= index) return;
  norm.inputs.push_back(other);
  norm.outputs[0] = rewriter.node(*add).outputs[0];
  rewriter.Erase(*add);
  rewriter.Replace(index, std::move(norm));
}

void CopyNarrowGradient(Rewriter& rewriter, int index) {
  Node norm = rewriter.node(index);
  for (const int reader : ReadersPastViews(rewriter, norm.outputs[0])) {
    if (!IsNeighbour(rewriter, reader, index) || !IsNarrowing(rewriter.graph(), rewriter.node(reader)))
      continue;
    norm.outputs.push_back(TakeCast(rewriter, reader, norm));
    return rewriter.Replace(index, std::move(norm));
  }
}

// ---- Batch norm

// Where relu(batch_norm(x)) is positive follows from x, which the gradients read anyway.
void RemakeRelu(Rewriter& rewriter, int index) {
  const Graph& graph = rewriter.graph();
  Node sums = rewriter.node(index);
  const ValueId masked = sums.inputs[0];
  const auto made_by = [&](ValueId value, ScalarOp op) {
    const int maker = rewriter.producer(value);
    return maker >= 0 && ops::SoleScalarOp(graph, rewriter.node(maker)) == op;
  };
  if (!made_by(masked, ScalarOp::kReluGrad)) return;
  const int mask = rewriter.producer(masked);
  const ValueId dy = rewriter.node(mask).inputs[0];
  const ValueId y = rewriter.node(mask).inputs[1];
  // A sum of two gradients is better made once, by the sums' kernel.
  if (!made_by(y, ScalarOp::kRelu) || made_by(dy, ScalarOp::kAdd)) return;
  const int forward = rewriter.producer(rewriter.node(rewriter.producer(y)).inputs[0]);
  if (forward < 0 || rewriter.node(forward).op != &ops::kBatchNorm) return;
  const ValueIds given = rewriter.node(forward).inputs;
  const auto is_gradient = [&](int reader) {
    if (reader == Graph::kResult) return false;
    const Node& node = rewriter.node(reader);
    return (reader == index || node.op == &ops::kBatchNormGradInput) && node.inputs[1] == given[0] &&
           node.inputs[2] == given[1];
  };
  if (given.size() != 4 || !std::ranges::all_of(rewriter.readers(masked), is_gradient)) return;
  // As under ZeRO, where the backward pass gathers its own.
  if (rewriter.producer(given[2]) >= 0 || rewriter.producer(given[3]) >= 0) return;
  for (const int reader : std::set(rewriter.readers(masked))) {
    Node gradient = rewriter.node(reader);
    gradient.attrs.As<ops::BatchNormAttrs>().relu = true;
    gradient.inputs[0] = dy;
    if (reader == index) gradient.inputs.push_back(given[2]);
    gradient.inputs.push_back(given[3]);
    rewriter.Replace(reader, std::move(gradient));
  }
  rewriter.Erase(mask);
}

// ---- Attention

// The tensor of which the node's q, k and v are the thirds of each row.
std::optional<ValueId> StackOf(const Rewriter& rewriter, const Node& attention) {
  const Graph& graph = rewriter.graph();
  const TensorType q = graph.type(attention.inputs[0]);
  if (q.layout != Layout({0, 2, 1, 3}) || q.size() == 0) return std::nullopt;
  const int64_t width = q.shape[1] * q.shape[3];
  std::optional<ValueId> stack;
  for (int64_t part = 0; part < 3; ++part) {
    const std::optional<int> writer = WriterOf(rewriter, attention.inputs[part], ops::kSlice);
    if (!writer || graph.type(attention.inputs[part]) != q) return std::nullopt;
    const Node& slice = rewriter.node(*writer);
    const TensorType whole = graph.type(slice.inputs[0]);
    const Shape shape = graph.shape(slice.outputs[0]);
    const int64_t axis = std::ranges::mismatch(shape, whole.shape).in1 - shape.begin();
    if (stack.value_or(slice.inputs[0]) != slice.inputs[0] || !whole.layout.row_major() ||
        whole.size() != 3 * q.size() || whole.shape[axis] != 3 * shape[axis] ||
        shape[axis] * whole.strides()[axis] != width ||
        slice.attrs.As<ops::BoxAttrs>().starts[axis] != part * shape[axis]) {
      return std::nullopt;
    }
    stack = slice.inputs[0];
  }
  return stack;
}

// The node that puts the three gradients side by side in each row of `width` elements.
std::optional<int> JoinerOf(const Rewriter& rewriter, int index, int64_t width) {
  const std::optional<int> concat = OnlyReader(rewriter, index, 0, ops::kConcat);
  if (!concat || rewriter.node(*concat).inputs.size() != 3) return std::nullopt;
  const Node& joiner = rewriter.node(*concat);
  const Shape shape = rewriter.graph().shape(joiner.outputs[0]);
  for (size_t part = 0; part < 3; ++part) {
    if (OnlyReader(rewriter, index, part, ops::kConcat) != concat ||
        BeforeViews(rewriter, joiner.inputs[part]) != rewriter.node(index).outputs[part]) {
      return std::nullopt;
    }
  }
  return ElementCount({shape.begin() + joiner.attrs.As<ops::Along>().axis, shape.end()}) == width
             ? concat
             : std::nullopt;
}

void KeepStacked(Rewriter& rewriter, int index) {
  Node attention = rewriter.node(index);
  const std::optional<ValueId> stack = StackOf(rewriter, attention);
  if (!stack) return;
  const Shape q = rewriter.graph().shape(attention.inputs[0]);
  const Shape stacked{q[0], q[2], 3, q[1], q[3]};
  if (attention.op == &ops::kAttentionGrad) {
    const std::optional<int> joiner = JoinerOf(rewriter, index, 3 * q[1] * q[3]);
    if (!joiner) return;
    attention.outputs = {TakeOver(rewriter, *joiner, stacked)};
  }
  attention.inputs.erase(attention.inputs.begin(), attention.inputs.begin() + 2);
  attention.inputs[0] = Reshaped(rewriter, index, *stack, stacked);
  attention.attrs.As<ops::AttentionAttrs>().stacked = true;
  rewriter.Replace(index, std::move(attention));
}

// ---- Class sums

// How much longer the rows of `whole` are, if `part` is the start of each.
std::optional<int64_t> PaddingOf(const Graph& graph, const Node& node, ValueId part, ValueId whole) {
  Shape shape = graph.shape(part);
  const Shape padded = graph.shape(whole);
  const int64_t padding = padded.back() - std::exchange(shape.back(), padded.back());
  const bool starts_rows = shape == padded && node.attrs.As<ops::BoxAttrs>().starts == Shape(shape.size());
  return starts_rows && AreRowMajor(graph, {part, whole}) ? std::optional(padding) : std::nullopt;
}

// The logits and their gradient stay as AlignProducts has padded them.
void KeepPadded(Rewriter& rewriter, int index) {
  const Graph& graph = rewriter.graph();
  Node sums = rewriter.node(index);
  Shape shape = graph.shape(sums.inputs[0]);
  const auto padding_of = [&](const Node& node, ValueId part, ValueId whole) {
    return graph.shape(part).back() == shape.back() ? PaddingOf(graph, node, part, whole) : std::nullopt;
  };
  const std::optional<int> writer = WriterOf(rewriter, sums.inputs[0], ops::kSlice);
  if (!writer) return;
  const Node slice = rewriter.node(*writer);
  const std::optional<int64_t> padding = padding_of(slice, slice.outputs[0], slice.inputs[0]);
  if (!padding) return;
  const std::optional<int> pad = OnlyReader(rewriter, index, 0, ops::kPad);
  if (sums.op == &ops::kClassSumsGrad) {
    if (!pad) return;
    const Node& node = rewriter.node(*pad);
    if (padding_of(node, node.inputs[0], node.outputs[0]) != padding) return;
  }
  shape.back() += *padding;
  if (sums.op == &ops::kClassSumsGrad) sums.outputs[0] = TakeOver(rewriter, *pad, shape);
  sums.inputs[0] = Reshaped(rewriter, index, slice.inputs[0], shape);
  sums.attrs.As<ops::ClassSumsAttrs>().padding = *padding;
  rewriter.Replace(index, std::move(sums));
}

constexpr Pattern kNeighbourPatterns[] = {
    {&ops::kRowNorm, NarrowResult},         {&ops::kRowNormGrad, ReadNarrowGradient},
    {&ops::kRowNormGrad, AddOtherPath},     {&ops::kRowNormGrad, CopyNarrowGradient},
    {&ops::kBatchNormGradSums, RemakeRelu}, {&ops::kAttention, KeepStacked},
    {&ops::kAttentionGrad, KeepStacked},    {&ops::kClassSums, KeepPadded},
    {&ops::kClassSumsGrad, KeepPadded}};

}  // namespace

void AbsorbNeighbours(Graph& graph, const Target& target) {
  if (!target.properties().absorbs_neighbours) return;
  Rewriter rewriter(graph);
  ApplyPatterns(rewriter, kNeighbourPatterns);
  for (const int index : std::views::iota(0, static_cast<int>(graph.nodes.size())) | std::views::reverse) {
    const Node& node = rewriter.node(index);
    const bool only_moves = node.op != nullptr && (node.op->kind == OpKind::kView || node.op == &ops::kSlice);
    if (only_moves && rewriter.readers(node.outputs[0]).empty()) rewriter.Erase(index);
  }
  rewriter.Finish();
}

}  // namespace sluice
