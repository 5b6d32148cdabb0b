#include "job/nn/losses.h"

#include <limits>

#include "core/ops/build.h"
#include "job/ops.h"
#include "job/recorder.h"

namespace sluice {
namespace {

using ops::Scalars;

constexpr auto kIgnored = static_cast<double>(kIgnoredTarget);

// The targets as i64, once they are known to suit the logits.
Value ClassTargets(std::string_view op, Value logits, Value targets, Caller caller) {
  Recorder& recorder = Recorder::At(logits, caller);
  recorder.Id(logits);
  recorder.Id(targets);
  const Shape shape = logits.shape();
  if (shape.empty() || shape.back() == 0 || targets.shape() != Shape(shape.begin(), shape.end() - 1)) {
    return recorder.Refuse(op, " has logits ", ToString(shape), " and targets ", ToString(targets.shape()),
                           "; it needs one target for each row of classes");
  }
  if (IsFloat(targets.dtype()))
    return recorder.Refuse(op, " targets are ", NameOf(targets.dtype()), ", but must be integers");
  recorder.RequireClasses(targets, shape.back());
  return Cast({targets, caller}, DType::kI64);
}

}  // namespace

Value CrossEntropy(Value logits, Value targets, Caller caller) {
  const Value labels = ClassTargets("CrossEntropy", logits, targets, caller);
  Shape column = labels.shape();
  column.push_back(1);
  const Value label_column = Reshape({labels, caller}, column);
  const Value log_probabilities = LogSoftmax({logits, caller}, -1);

  Recorder& recorder = Recorder::At(logits, caller);
  Graph& graph = recorder.graph();
  const int64_t classes = logits.dim(-1);
  // Comparing, unlike indexing, cannot go out of bounds. A computed target that is out of range gives NaN.
  const ValueId terms = ops::Map(
      graph, {recorder.Id(log_probabilities), recorder.Id(label_column), ops::Iota(graph, {classes}, 0)},
      [&](const Scalars& x) {
        const Scalar zero = x[0].Like(0);
        const Scalar wrong =
            Select(x[1] == kIgnored, zero, x[0].Like(std::numeric_limits<double>::quiet_NaN()));
        const Scalar unpicked =
            Select(x[1] < 0, wrong, Select(x[1] < static_cast<double>(classes), zero, wrong));
        return Select(x[1] == x[2], -x[0], unpicked);
      });
  const Value total = Sum({recorder.Wrap(terms), caller});
  return Operand(total, caller) / Maximum({CountTargets(labels, caller), caller}, 1);
}

Value MeanSquaredError(Value predictions, Value targets, Caller caller) {
  if (predictions.shape() != targets.shape()) {
    return Recorder::At(predictions, caller)
        .Refuse("MeanSquaredError has predictions ", ToString(predictions.shape()), " and targets ",
                ToString(targets.shape()), ", which must be of one shape");
  }
  const Operand error(Operand(predictions, caller) - targets, caller);
  return Mean({error * error, caller});
}

Value CountTargets(Value targets, Caller caller) {
  const Operand ignored(Equal({Cast({targets, caller}, DType::kI64), caller}, kIgnored), caller);
  return Sum({Equal(ignored, 0), caller});
}

Value CountCorrect(Value logits, Value targets, Caller caller) {
  const Value labels = ClassTargets("CountCorrect", logits, targets, caller);
  return Sum({Equal({ArgMax({logits, caller}, -1), caller}, labels), caller});
}

}  // namespace sluice
