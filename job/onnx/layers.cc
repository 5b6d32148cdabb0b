// Products, attention and normalisations.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/ops/attention.h"
#include "core/ops/norm.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

using enum ScalarOp;

constexpr double kEpsilon = 1e-5;

// Input `i` must not make the result larger than `shape`.
absl::Status CheckBroadcasts(const Call& call, size_t i, const Shape& shape) {
  const Shape own = call.shape(i);
  if (ops::BroadcastsTo(own, shape)) return absl::OkStatus();
  return Invalid("input ", i, " is ", ToString(own), ", which does not broadcast to ", ToString(shape));
}

Lowered MatMul(Call& call) { return ValueIds{MatMulOrAttention(call, call.input(0), call.input(1))}; }

Lowered Gemm(Call& call) {
  if (call.rank(0) != 2 || call.rank(1) != 2)
    return Invalid("A is ", ToString(call.shape(0)), " and B ", ToString(call.shape(1)),
                   "; both must be matrices");
  const auto scaled = [&](ValueId value, std::string_view attribute) {
    const double factor = call.Float(attribute, 1);
    return factor == 1 ? value : call.Map({value}, [&](const Scalars& x) { return x[0] * factor; });
  };
  Graph& graph = call.graph();
  const ValueId product = scaled(
      ops::MatMul(graph, call.input(0), call.input(1), call.Int("transA") != 0, call.Int("transB") != 0),
      "alpha");
  if (!call.HasInput(2) || call.Float("beta", 1) == 0) return ValueIds{product};
  RETURN_IF_ERROR(CheckBroadcasts(call, 2, graph.shape(product)));
  return ValueIds{ops::Map(graph, kAdd, {product, scaled(call.input(2), "beta")})};
}

// Input `i` as [batch, heads, length, width].
absl::StatusOr<ValueId> Heads(const Call& call, size_t i) {
  if (call.rank(0) == 4 && call.rank(i) == 4) return call.input(i);
  const Shape shape = call.shape(i);
  const int64_t heads = call.Int(i == 0 ? "q_num_heads" : "kv_num_heads");
  if (call.rank(0) != 3 || call.rank(i) != 3 || heads < 1 || shape[2] % heads != 0) {
    return Invalid(
        "input ", i, " is ", ToString(shape), " with ", heads,
        " heads; all three must have rank 4, or rank 3 and a count of heads that divides the last axis");
  }
  const ValueId parts = call.Reshape(call.input(i), {shape[0], shape[1], heads, shape[2] / heads});
  return ops::Transpose(call.graph(), parts, {0, 2, 1, 3});
}

// Repeats each head of the keys or values for its group of query heads.
ValueId ShareHeads(const Call& call, ValueId x, int64_t heads) {
  const Shape shape = call.graph().shape(x);
  if (shape[1] == heads || shape[1] == 0) return x;
  const ValueId copies =
      ops::BroadcastTo(call.graph(), call.Reshape(x, {shape[0], shape[1], 1, shape[2], shape[3]}),
                       {shape[0], shape[1], heads / shape[1], shape[2], shape[3]});
  return call.Reshape(copies, {shape[0], heads, shape[2], shape[3]});
}

ValueId Attend(const Call& call, ValueId q, ValueId k, ValueId v) {
  Graph& graph = call.graph();
  if (!graph.status().ok()) return kNoValue;
  const Shape queries = graph.shape(q);
  const Shape keys = graph.shape(k);
  const double scale = call.Float("scale", 1 / std::sqrt(static_cast<double>(queries[3])));
  const bool causal = call.Int("is_causal") != 0;
  if (!call.HasInput(3) && graph.shape(v) == keys && keys[0] == queries[0] && keys[1] == queries[1] &&
      std::isfinite(scale)) {
    return AttendToRepeatedHeads(graph, q, k, v, {.scale = scale, .causal = causal});
  }
  // A node for each step, in which MatMulOrAttention may yet find masks that the op has.
  const ValueId products = ops::BroadcastMatMul(graph, q, ops::Transpose(graph, k, {0, 1, 3, 2}));
  ValueId scores = call.Map({products}, [&](const Scalars& x) { return x[0] * scale; });
  const auto mask = [&](ValueId by) {
    scores = call.Map({scores, by}, [](const Scalars& x) {
      if (x[1].dtype() == DType::kBool) return Select(x[1], x[0], x[0].Like(Lowest(DType::kF32)));
      return x[0] + Cast(x[1], DType::kF32);
    });
  };
  if (call.HasInput(3)) mask(call.input(3));
  if (causal)
    mask(ops::Map(graph, kLessEqual, {ops::Iota(graph, {keys[2]}, 0), ops::Iota(graph, {queries[2], 1}, 0)}));
  return MatMulOrAttention(call, call.Softmax(scores, 3, SoftmaxForm::kZeroIfAllMasked), v);
}

// The form that PyTorch exports from opset 23 on: with no cache, and one output.
Lowered Attention(Call& call) {
  if (call.Float("softcap") != 0) return Invalid("its attribute softcap is not supported");
  Graph& graph = call.graph();
  ASSIGN_OR_RETURN(const ValueId queries, Heads(call, 0));
  ASSIGN_OR_RETURN(const ValueId keys, Heads(call, 1));
  ASSIGN_OR_RETURN(const ValueId values, Heads(call, 2));
  RETURN_IF_ERROR(graph.status());
  const Shape q = graph.shape(queries);
  const int64_t length = graph.shape(keys)[2];
  RETURN_IF_ERROR(CheckBroadcasts(call, 3, {q[0], q[1], q[2], length}));
  const ValueId k = ShareHeads(call, keys, q[1]);
  const ValueId y = Attend(call, queries, k, ShareHeads(call, values, q[1]));
  if (call.rank(0) == 4) return ValueIds{y};
  return ValueIds{
      call.Reshape(ops::Transpose(graph, y, {0, 2, 1, 3}), {q[0], q[2], q[1] * graph.shape(values)[3]})};
}

struct Standardized {
  ValueId y;
  ValueId mean;
  ValueId variance;
  ValueId inverse_deviation;
};

// The variance is that of the centred values, so nothing cancels.
Standardized Standardize(const Call& call, ValueId x, const Shape& axes) {
  Graph& graph = call.graph();
  const ValueId mean = ops::Mean(graph, x, axes);
  const ValueId centred = ops::Map(graph, kSub, {x, mean});
  const ValueId variance = ops::Mean(graph, ops::Map(graph, kMul, {centred, centred}), axes);
  const ValueId inverse = call.Map(
      {variance}, [&](const Scalars& v) { return 1 / Apply(kSqrt, v[0] + call.Float("epsilon", kEpsilon)); });
  return {ops::Map(graph, kMul, {centred, inverse}), mean, variance, inverse};
}

ValueId Affine(const Call& call, ValueId x, ValueId scale, ValueId bias) {
  if (bias == kNoValue) return ops::Map(call.graph(), kMul, {x, scale});
  return call.Map({x, scale, bias}, [](const Scalars& v) { return v[0] * v[1] + v[2]; });
}

ValueId ChannelAffine(const Call& call, ValueId x, ValueId scale, ValueId bias) {
  return Affine(call, x, ops::PerChannel(call.graph(), scale, x), ops::PerChannel(call.graph(), bias, x));
}

// All inputs but the first must be vectors of `size`.
absl::Status CheckVectors(const Call& call, int64_t size) {
  for (size_t i = 1; i < call.inputs().size(); ++i) {
    if (call.shape(i) != Shape{size}) {
      return Invalid("input ", i, " is ", ToString(call.shape(i)), ", but for ", ToString(call.shape(0)),
                     " it must be [", size, "]");
    }
  }
  return absl::OkStatus();
}

// The axes that a layer norm covers.
absl::StatusOr<Shape> LayerAxes(const Call& call) {
  if (call.Int("stash_type", 1) != 1 && call.Int("stash_type") != 11)
    return Invalid("stash_type is ", call.Int("stash_type"), ", but must be float (1) or double (11)");
  for (const size_t i : {1, 2}) RETURN_IF_ERROR(CheckBroadcasts(call, i, call.shape(0)));
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis", -1)));
  return AxisRange(axis, call.rank(0));
}

// Applies `norm`, of a value and two weights, to the input with its last `axes` taken as one. It gets the
// weights only if they are the same for every row.
ValueId NormalizeRows(const Call& call, const Shape& axes,
                      const std::function<ValueId(ValueId, ValueId, ValueId)>& norm) {
  const Shape shape = call.shape(0);
  const Shape row(shape.end() - std::ssize(axes), shape.end());
  Shape rows(shape.begin(), shape.end() - std::ssize(axes));
  rows.push_back(ElementCount(row));
  const ValueId x = call.Reshape(call.input(0), rows);
  if (call.shape(1) != row || (call.HasInput(2) && call.shape(2) != row))
    return Affine(call, call.Reshape(norm(x, kNoValue, kNoValue), shape), call.input(1), call.input(2));
  const auto weight = [&](size_t i) {
    return call.HasInput(i) ? call.Reshape(call.input(i), {rows.back()}) : kNoValue;
  };
  return call.Reshape(norm(x, weight(1), weight(2)), shape);
}

Lowered LayerNorm(Call& call) {
  ASSIGN_OR_RETURN(const Shape axes, LayerAxes(call));
  const ValueId y = NormalizeRows(call, axes, [&](ValueId x, ValueId gamma, ValueId beta) {
    return ops::LayerNorm(call.graph(), x, gamma, beta, call.Float("epsilon", kEpsilon));
  });
  if (!call.Wants(1) && !call.Wants(2)) return ValueIds{y, kNoValue, kNoValue};
  const Standardized statistics = Standardize(call, call.input(0), axes);
  return ValueIds{y, statistics.mean, statistics.inverse_deviation};
}

Lowered RmsNorm(Call& call) {
  ASSIGN_OR_RETURN(const Shape axes, LayerAxes(call));
  return ValueIds{NormalizeRows(call, axes, [&](ValueId x, ValueId gamma, ValueId /*beta*/) {
    return ops::RmsNorm(call.graph(), x, gamma, call.Float("epsilon", kEpsilon));
  })};
}

// Inputs 1 and 2 have a weight for each channel of `x`, or for each of equal runs of them.
ValueId NormalizeGroups(Call& call, ValueId x, int64_t groups) {
  Graph& graph = call.graph();
  const int64_t channels = graph.shape(x)[1];
  const auto per_channel = [&](size_t i) {
    const int64_t runs = call.shape(i)[0];
    const ValueId each = ops::BroadcastTo(graph, call.Reshape(call.input(i), {runs, 1}),
                                          {runs, channels / std::max<int64_t>(runs, 1)});
    return call.Reshape(call.Convert(each, DType::kF32), {channels});
  };
  return graph.Add(ops::kGroupNorm, {x, per_channel(1), per_channel(2)},
                   ops::GroupNormAttrs{groups, call.Float("epsilon", kEpsilon)});
}

Lowered InstanceNorm(Call& call) {
  RETURN_IF_ERROR(call.RequireChannels());
  const Shape shape = call.shape(0);
  RETURN_IF_ERROR(CheckVectors(call, shape[1]));
  // A group norm is exported as this, of a view with a channel for each group.
  ValueId x = call.input(0);
  const auto nodes = std::views::reverse(call.graph().nodes);
  const auto view = std::ranges::find(nodes, ValueIds{x}, &Node::outputs);
  if (view != nodes.end() && view->op == &ops::kReshape && shape[1] > 0) {
    const Shape image = call.graph().shape(view->inputs[0]);
    if (image.size() > 2 && image[0] == shape[0] && image[1] % shape[1] == 0) x = view->inputs[0];
  }
  return ValueIds{call.Reshape(NormalizeGroups(call, x, std::max<int64_t>(shape[1], 1)), shape)};
}

Lowered GroupNorm(Call& call) {
  RETURN_IF_ERROR(call.RequireChannels());
  const Shape shape = call.shape(0);
  const int64_t groups = call.Int("num_groups");
  if (groups < 1 || shape[1] % groups != 0)
    return Invalid("the ", shape[1], " channels of ", ToString(shape), " do not form ", groups, " groups");
  // Until opset 21, the weights were one for each group.
  RETURN_IF_ERROR(CheckVectors(call, call.opset() < 21 ? groups : shape[1]));
  return ValueIds{NormalizeGroups(call, call.input(0), groups)};
}

// By its parameters, or if it has none, by its running statistics.
bool IsFrozenNorm(const Call& call) {
  if (!call.IsParameter(1) && !call.IsParameter(2)) return call.IsFrozen(3) && call.IsFrozen(4);
  return (!call.IsParameter(1) || call.IsFrozen(1)) && (!call.IsParameter(2) || call.IsFrozen(2));
}

Lowered BatchNorm(Call& call) {
  Graph& graph = call.graph();
  if (call.rank(0) == 0) return Invalid("the input is a scalar, but must be [N,C,...]");
  const Shape shape = call.rank(0) == 1 ? Shape{call.shape(0)[0], 1} : call.shape(0);
  RETURN_IF_ERROR(CheckVectors(call, shape[1]));
  const ValueId x = call.Reshape(call.input(0), shape);
  const ValueId scale = call.input(1);
  const ValueId bias = call.input(2);
  const double epsilon = call.Float("epsilon", kEpsilon);
  const bool stored = call.IsStatistic(3) && call.IsStatistic(4);

  ValueId y = kNoValue;
  ValueIds running{call.input(3), call.input(4)};
  ValueIds batch = running;
  const bool evaluates = stored && (IsFrozenNorm(call) || !call.training());
  if (evaluates || !UsesBatchStatistics(call.node(), call.opset())) {
    y = ops::Normalize(graph, x, scale, bias, running[0], running[1], epsilon);
  } else {
    if (stored) {
      // As PyTorch trains: the running variance follows the unbiased one.
      const ops::BatchNormResult result =
          ops::BatchNorm(graph, x, scale, bias, epsilon, call.recorder().batch_norm_groups());
      y = result.y;
      batch = {result.mean, result.variance};
    } else {
      Shape axes = AxisRange(1, std::ssize(shape));
      axes[0] = 0;
      const Standardized result = Standardize(call, x, axes);
      y = ChannelAffine(call, result.y, scale, bias);
      batch = {call.Reshape(result.mean, {shape[1]}), call.Reshape(result.variance, {shape[1]})};
    }
    const double kept = call.Float("momentum", 0.9);
    for (const size_t i : {0, 1}) {
      running[i] =
          call.Map({running[i], batch[i]}, [&](const Scalars& v) { return kept * v[0] + (1 - kept) * v[1]; });
      if (stored) call.AssignStatistic(3 + i, running[i]);
    }
  }
  // The last two are outputs in opset 13 alone.
  return ValueIds{call.Reshape(y, call.shape(0)), running[0], running[1], batch[0], batch[1]};
}

Lowered LocalResponseNorm(Call& call) {
  constexpr int64_t kMostChannels = 1 << 10;
  RETURN_IF_ERROR(call.RequireChannels());
  const int64_t size = call.Int("size");
  if (size < 1 || size > kMostChannels)
    return Invalid("the size is ", size, ", but must be from 1 to ", kMostChannels);
  Graph& graph = call.graph();
  Shape shape = call.shape(0);
  Shape starts(shape.size(), 0);
  starts[1] = (size - 1) / 2;
  const int64_t channels = std::exchange(shape[1], shape[1] + size - 1);
  const ValueId squares =
      ops::Pad(graph, ops::Map(graph, kMul, {call.input(0), call.input(0)}), starts, shape);
  ValueId sum = ops::Part(graph, squares, 1, 0, channels);
  for (int64_t i = 1; i < size; ++i)
    sum = ops::Map(graph, kAdd, {sum, ops::Part(graph, squares, 1, i, channels)});
  return ValueIds{call.Map({call.input(0), sum}, [&](const Scalars& x) {
    const Scalar base = call.Float("bias", 1) + call.Float("alpha", 1e-4) / static_cast<double>(size) * x[1];
    return x[0] * Apply(kExp, -call.Float("beta", 0.75) * Apply(kLog, base));
  })};
}

// Input `i` at the positions that input 3 names, if any, as [batch,length,pairs].
absl::StatusOr<ValueId> RotaryTable(const Call& call, size_t i, int64_t pairs) {
  if (call.rank(i) != (call.HasInput(3) ? 2 : 3) || call.shape(i).back() != pairs ||
      (call.HasInput(3) && call.rank(3) != 2)) {
    return Invalid("input ", i, " is ", ToString(call.shape(i)), ", but must be [batch,length,", pairs,
                   "], or [positions,", pairs, "] with position_ids of [batch,length]");
  }
  if (!call.HasInput(3)) return call.input(i);
  RETURN_IF_ERROR(call.CheckIndices(3, {call.shape(i)[0]}));
  return ops::Gather(call.graph(), call.input(i), call.input(3), 0);
}

Lowered RotaryEmbedding(Call& call) {
  Graph& graph = call.graph();
  Shape shape = call.shape(0);
  const int64_t heads = call.Int("num_heads");
  if (shape.size() == 3 && heads > 0 && shape[2] % heads == 0)
    shape = {shape[0], shape[1], heads, shape[2] / heads};
  const int64_t width = call.Int("rotary_embedding_dim") != 0 || shape.empty()
                            ? call.Int("rotary_embedding_dim")
                            : shape.back();
  if (shape.size() != 4 || width < 2 || width % 2 != 0 || width > shape[3]) {
    return Invalid("the input ", ToString(call.shape(0)),
                   " must have rank 4, or rank 3 and num_heads that divide its last axis, and the ", width,
                   " elements to rotate must be pairs within a head");
  }
  const ValueId x = call.Reshape(call.input(0), shape);
  const int64_t axis = call.Int("interleaved") != 0 ? 4 : 3;  // Of the two elements of a pair.
  Shape paired{shape[0], shape[1], shape[2], width / 2, width / 2};
  paired[axis] = 2;
  const ValueId pairs = call.Reshape(ops::Part(graph, x, 3, 0, width), paired);
  ValueIds operands{ops::Part(graph, pairs, axis, 0, 1), ops::Part(graph, pairs, axis, 1, 1)};
  for (const size_t i : {1, 2}) {
    ASSIGN_OR_RETURN(const ValueId table, RotaryTable(call, i, width / 2));
    RETURN_IF_ERROR(graph.status());
    Shape spread = graph.shape(table);
    spread.insert(spread.begin() + (call.rank(0) == 4 ? 1 : 2), 1);
    spread.insert(spread.begin() + axis, 1);
    operands.push_back(call.Reshape(table, spread));
  }
  const ValueIds turned = ops::MapMany(graph, operands, [](ExprBuilder&, const Scalars& v) {
    return Scalars{v[0] * v[2] - v[1] * v[3], v[0] * v[3] + v[1] * v[2]};
  });
  ValueId y = call.Reshape(ops::Concat(graph, turned, axis), {shape[0], shape[1], shape[2], width});
  if (width < shape[3]) y = ops::Concat(graph, {y, ops::Part(graph, x, 3, width, shape[3] - width)}, 3);
  return ValueIds{call.Reshape(y, call.shape(0))};
}

}  // namespace

std::vector<Operator> LayerOperators() {
  constexpr std::string_view kLayerNorm = "axis:i epsilon:f stash_type:i";
  return {
      {"Attention", "xxx|x", Attention,
       "is_causal:i kv_num_heads:i q_num_heads:i scale:f softcap:f qk_matmul_output_mode:i", 1, kWidens},
      {"BatchNormalization", "xwwrr", BatchNorm, "epsilon:f momentum:f training_mode:i", 5, kWidens},
      {"Gemm", "ww|w", Gemm, "alpha:f beta:f transA:i transB:i", 1, kWidens},
      {"GroupNormalization", "xww", GroupNorm, "epsilon:f num_groups:!i stash_type:i", 1, kWidens},
      {"InstanceNormalization", "xww", InstanceNorm, "epsilon:f", 1, kWidens},
      {"LRN", "x", LocalResponseNorm, "alpha:f beta:f bias:f size:!i", 1, kWidens},
      {"LayerNormalization", "xw|w", LayerNorm, kLayerNorm, 3, kWidens},
      {"MatMul", "ww", MatMul, "", 1, kWidens},
      {"RMSNormalization", "xw", RmsNorm, kLayerNorm, 1, kWidens},
      {"RotaryEmbedding", "xxx|n", RotaryEmbedding, "interleaved:i num_heads:i rotary_embedding_dim:i", 1,
       kWidens},
  };
}

}  // namespace sluice::onnx
