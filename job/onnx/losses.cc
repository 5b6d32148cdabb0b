// The two losses of a classifier.
#include <algorithm>

#include "core/ops/cross_entropy.h"
#include "job/nn/losses.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

constexpr auto kIgnoredLabel = static_cast<double>(kIgnoredTarget);

// Input 1 as i64, with our own label for those that are ignored.
absl::StatusOr<ValueId> LabelsOf(const Call& call) {
  RETURN_IF_ERROR(call.RequireChannels());
  Shape rows = call.shape(0);
  const int64_t classes = rows[1];
  rows.erase(rows.begin() + 1);
  if (call.shape(1) != rows || (call.HasInput(2) && call.shape(2) != Shape{classes})) {
    return Invalid("for the scores ", ToString(call.shape(0)), ", the labels must be ", ToString(rows),
                   " and any weights [", classes, "], but they are ", ToString(call.shape(1)), " and ",
                   ToString(call.shape(2)));
  }
  ValueId labels = call.Convert(call.input(1), DType::kI64);
  if (const int64_t ignored = call.Int("ignore_index", kIgnoredTarget); ignored != kIgnoredTarget) {
    labels = call.Map({labels}, [&](const Scalars& x) {
      return Select(x[0] == static_cast<double>(ignored), x[0].Like(kIgnoredLabel), x[0]);
    });
  }
  call.recorder().RequireClasses(call.recorder().Wrap(labels), classes);
  return labels;
}

ValueId WeighAndReduce(const Call& call, ValueId terms, ValueId labels) {
  Graph& graph = call.graph();
  const ValueId places =
      call.Map({labels}, [](const Scalars& x) { return Apply(ScalarOp::kMax, x[0], x[0].Like(0)); });
  const ValueId own =
      call.HasInput(2) ? ops::Gather(graph, call.input(2), places, 0) : ops::Fill(graph, {}, DType::kF32, 1);
  const ValueId weights =
      call.Map({labels, own}, [](const Scalars& x) { return Select(x[0] < 0, x[1].Like(0), x[1]); });
  if (call.HasInput(2)) terms = ops::Map(graph, ScalarOp::kMul, {terms, weights});
  if (call.Text("reduction") == "none") return terms;
  const ValueId total = ops::SumAll(graph, terms);
  return call.Text("reduction") == "sum"
             ? total
             : ops::Map(graph, ScalarOp::kDiv, {total, ops::SumAll(graph, weights)});
}

Lowered NegativeLogLikelihood(Call& call) {
  ASSIGN_OR_RETURN(const ValueId labels, LabelsOf(call));
  Graph& graph = call.graph();
  Shape column = call.shape(0);
  column[1] = 1;
  const ValueId picked =
      call.Map({call.input(0), call.Reshape(labels, column), ops::PlacesAlong(graph, call.input(0), 1)},
               [](const Scalars& x) { return Select(x[1] == x[2], -x[0], x[0].Like(0)); });
  return ValueIds{WeighAndReduce(
      call, call.Reshape(ops::Reduce(graph, ops::kReduceSum, picked, {1}), call.shape(1)), labels)};
}

Lowered SoftmaxCrossEntropy(Call& call) {
  ASSIGN_OR_RETURN(const ValueId labels, LabelsOf(call));
  Graph& graph = call.graph();
  Shape classes_last = AxisRange(0, call.rank(0));
  std::rotate(classes_last.begin() + 1, classes_last.begin() + 2, classes_last.end());
  const ValueId terms = ops::CrossEntropies(graph, ops::Transpose(graph, call.input(0), classes_last), labels,
                                            kIgnoredTarget, call.recorder().tensor_parts());
  return ValueIds{WeighAndReduce(call, terms, labels),
                  call.Wants(1) ? call.Softmax(call.input(0), 1, SoftmaxForm::kLogarithm) : kNoValue};
}

}  // namespace

std::vector<Operator> LossOperators() {
  constexpr std::string_view kAttributes = "ignore_index:i reduction=mean|sum|none";
  return {
      {"NegativeLogLikelihoodLoss", "xn|n", NegativeLogLikelihood, kAttributes, 1, kWidens},
      {"SoftmaxCrossEntropyLoss", "xn|n", SoftmaxCrossEntropy, kAttributes, 2, kWidens},
  };
}

}  // namespace sluice::onnx
