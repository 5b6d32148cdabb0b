#include "job/nn/losses.h"

#include "core/ops/cross_entropy.h"
#include "job/ops.h"
#include "job/recorder.h"

namespace sluice {
namespace {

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
  Recorder& recorder = Recorder::At(logits, caller);
  const ValueId terms = ops::CrossEntropies(recorder.graph(), recorder.Id(logits), recorder.Id(labels),
                                            kIgnoredTarget, recorder.tensor_parts());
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
  if (!IsFloat(logits.dtype())) return Sum({Equal({ArgMax({logits, caller}, -1), caller}, labels), caller});
  Recorder& recorder = Recorder::At(logits, caller);
  const ValueId correct =
      ops::AreBest(recorder.graph(), recorder.Id(logits), recorder.Id(labels), recorder.tensor_parts());
  return Sum({recorder.Wrap(correct), caller});
}

}  // namespace sluice
