#include "core/ops/cross_entropy.h"

#include <glog/logging.h>

#include <limits>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

using Limits = std::numeric_limits<float>;

constexpr size_t kLabels = 1;

absl::StatusOr<Types> InferCrossEntropy(const KernelSpec& spec) {
  RETURN_IF_ERROR(CheckFloatType("the tensor of logits", spec.inputs[0]));
  Shape shape = spec.inputs[kLabels].shape;
  shape.push_back(spec.attrs.As<ClassSumsAttrs>().parts);
  const TensorType floats{DType::kF32, shape};
  return Types{floats, floats, floats, {DType::kI64, shape}};
}

ValueIds CrossEntropyGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  ValueIds operands{node.inputs[0], node.inputs[kLabels], node.outputs[0], node.outputs[1], node.outputs[3]};
  for (const size_t i : {0, 1, 2}) {
    const ValueId grad = request.output_grads[i];
    operands.push_back(grad != kNoValue ? grad : Fill(graph, graph.shape(node.outputs[i]), DType::kF32, 0));
  }
  return {graph.Add(kClassSumsGrad, operands, node.attrs), kNoValue};
}

Signatures CrossEntropyShardings(const KernelSpec& spec, const Parts& parts) {
  const Shape& logits = spec.inputs[0].shape;
  const int64_t last = std::ssize(logits) - 1;
  Signatures signatures;
  for (int64_t dim = 0; dim <= last; ++dim) {
    const Placement split = Placement::Split(dim);
    signatures.push_back({{spec.inputs.size(), split}, {spec.outputs.size(), split}});
  }
  signatures.back().inputs[kLabels] = kBroadcast;
  // With no more classes than parts, the sums are no smaller than the logits.
  if (parts.back() != spec.attrs.As<ClassSumsAttrs>().parts || logits[last] <= parts.back())
    signatures.pop_back();
  return signatures;
}

void KeepParts(Attrs& attrs, const Box& logits, const Box& sums) {
  const Range first = ShareOf(logits.whole.back(), sums.whole.back(), sums.starts.back());
  CHECK(first.begin == logits.starts.back() && sums.shape.back() > 0) << "the classes are cut within a part";
  ClassSumsAttrs& own = attrs.As<ClassSumsAttrs>();
  own.start += first.begin;
  own.parts = sums.shape.back();
}
void Localize(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& outputs) {
  KeepParts(attrs, inputs[0], outputs[0]);
}
void LocalizeGrad(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  KeepParts(attrs, inputs[0], inputs.back());
}

struct ClassSums {
  ValueId top;
  ValueId log_sum;
  ValueId picked;
  ValueId best;
};

ClassSums SumsOf(Graph& graph, ValueId logits, ValueId labels, int parts) {
  const ValueIds sums = graph.Add(kClassSums, {logits, labels}, ClassSumsAttrs{.parts = parts}, 4);
  return {sums[0], sums[1], sums[2], sums[3]};
}

// The sums of whole rows, from those of their parts.
ClassSums Joined(Graph& graph, const ClassSums& parts) {
  const Shape shape = graph.shape(parts.top);
  if (shape.empty() || shape.back() == 1) return parts;
  const int64_t axis = std::ssize(shape) - 1;
  const ValueId top = DetachedMax(graph, parts.top, axis);
  // A row that is all -inf may be an ignored one, whose gradient must be 0 and not NaN.
  const ValueId terms = Map(graph, {parts.top, top, parts.log_sum}, [](const Scalars& x) {
    return Apply(ScalarOp::kExp, x[0] - Apply(ScalarOp::kMax, x[1], x[1].Like(Limits::lowest())) + x[2]);
  });
  const ValueId log_sum = Map(graph, {Reduce(graph, kReduceSum, terms, {axis})}, [](const Scalars& x) {
    return Apply(ScalarOp::kLog, Select(x[0] == 0, x[0].Like(1), x[0]));
  });
  // The first class is the greatest of the negated ones.
  const ValueId negated = Map(graph, {parts.top, top, parts.best}, [](const Scalars& x) {
    return Select(x[0] == x[1], -x[2], Select(x[0] == x[0], x[2].Like(-0x1p62), -x[2]));
  });
  return {top, log_sum, Reduce(graph, kReduceSum, parts.picked, {axis}),
          Map(graph, ScalarOp::kNeg, {Reduce(graph, kReduceMax, negated, {axis})})};
}

}  // namespace

const OpDef kClassSums{.name = "class_sums",
                       .attrs = &kAttrsType<ClassSumsAttrs>,
                       .precision = PrecisionClass::kAny,
                       .infer = InferCrossEntropy,
                       .gradient = CrossEntropyGradient,
                       .signatures = CrossEntropyShardings,
                       .localize = Localize};
const OpDef kClassSumsGrad{.name = "class_sums_grad",
                           .attrs = &kAttrsType<ClassSumsAttrs>,
                           .precision = PrecisionClass::kAny,
                           .infer = LikeFirst,
                           .signatures = CrossEntropyShardings,
                           .localize = LocalizeGrad,
                           .in_place = [](const KernelSpec&) { return std::vector<InPlace>{{0, 0}}; }};

ValueId CrossEntropies(Graph& graph, ValueId logits, ValueId labels, int64_t ignored, int parts) {
  const ClassSums sums = Joined(graph, SumsOf(graph, logits, labels, parts));
  if (!graph.status().ok()) return kNoValue;
  const auto classes = static_cast<double>(graph.shape(logits).back());
  const ValueId column = Reshape(graph, labels, graph.shape(sums.top));
  const ValueId losses = Map(graph, {column, sums.log_sum, sums.top, sums.picked}, [&](const Scalars& x) {
    const Scalar otherwise =
        Select(x[0] == static_cast<double>(ignored), x[1].Like(0), x[1].Like(Limits::quiet_NaN()));
    return Select(x[0] < 0, otherwise, Select(x[0] < classes, x[1] + (x[2] - x[3]), otherwise));
  });
  return Reshape(graph, losses, graph.shape(labels));
}

std::pair<ValueId, ValueId> LogSumExp(Graph& graph, ValueId logits, int parts) {
  Shape rows = graph.shape(logits);
  if (!rows.empty()) rows.pop_back();
  const ClassSums sums = Joined(graph, SumsOf(graph, logits, Fill(graph, rows, DType::kI64, 0), parts));
  return {sums.top, sums.log_sum};
}

ValueId AreBest(Graph& graph, ValueId logits, ValueId labels, int parts) {
  const ValueId best = Joined(graph, SumsOf(graph, logits, labels, parts)).best;
  return Map(graph, ScalarOp::kEqual, {Reshape(graph, best, graph.shape(labels)), labels});
}

}  // namespace sluice::ops
