#include "job/nn/losses.h"

#include <cmath>

#include "core/ops/cross_entropy.h"
#include "job/ops.h"
#include "job/record/recorder.h"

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

// By how much the cross-entropy with even targets exceeds that with the labels, summed over the rows. The
// logarithm of the softmax's sum cancels, which leaves the label's logit less the mean one.
Value ExcessOfEvenTargets(Value logits, Value labels, Caller caller) {
  constexpr size_t kPicked = 2;
  Recorder& recorder = Recorder::At(logits, caller);
  // The loss has this node already, so it costs nothing.
  const ValueIds sums = recorder.graph().Add(ops::kClassSums, {recorder.Id(logits), recorder.Id(labels)},
                                             ops::ClassSumsAttrs{recorder.tensor_parts()}, 4);
  const Operand picked(Sum({recorder.Wrap(sums[kPicked]), caller}, {-1}), caller);
  const Value mean = Mean({Cast({logits, caller}, DType::kF32), caller}, {-1});
  return Sum({Where({Equal({labels, caller}, kIgnored), caller}, 0, picked - mean), caller});
}

}  // namespace

Value CrossEntropy(Value logits, Value targets, const CrossEntropyOptions& options, Caller caller) {
  const Value labels = ClassTargets("CrossEntropy", logits, targets, caller);
  Recorder& recorder = Recorder::At(logits, caller);
  const double smoothing = options.label_smoothing;
  if (std::isnan(smoothing) || smoothing < 0 || smoothing > 1)
    return recorder.Refuse("CrossEntropy's label_smoothing is ", smoothing, ", but must be from 0 to 1");
  const ValueId terms = ops::CrossEntropies(recorder.graph(), recorder.Id(logits), recorder.Id(labels),
                                            kIgnoredTarget, recorder.tensor_parts());
  Value total = Sum({recorder.Wrap(terms), caller});
  if (smoothing > 0)
    total = Operand(total, caller) + Operand(ExcessOfEvenTargets(logits, labels, caller), caller) * smoothing;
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
