#include "job/nn/losses.h"

#include <algorithm>
#include <cmath>

#include "core/ops/build.h"
#include "core/ops/cross_entropy.h"
#include "job/custom_op.h"
#include "job/nn/figures.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

constexpr auto kIgnored = static_cast<double>(kIgnoredTarget);

using Pair = std::vector<Value>;

// With a further axis of size 1.
Value Column(Value x) {
  Shape shape = x.shape();
  shape.push_back(1);
  return Reshape(x, shape);
}

Value ClassesLast(Value x, int64_t axis) {
  const int64_t rank = std::ssize(x.shape());
  if (axis == -1 || axis == rank - 1) return x;
  if (axis < -rank || axis >= rank)
    return Recorder::Current().Refuse("class_axis is ", axis, ", but the logits are ", ToString(x.shape()));
  Axes order = ops::AxisRange(0, rank);
  const auto classes = order.begin() + (axis + rank) % rank;
  std::rotate(classes, classes + 1, order.end());
  return Transpose(x, order);
}

Value WithIgnored(Value targets, std::optional<int64_t> ignore) {
  if (!ignore) return targets;
  const Value wide = Cast(targets, IsFloat(targets.dtype()) ? DType::kF32 : DType::kI64);
  return Where(Equal(wide, static_cast<double>(*ignore)), kIgnored, wide);
}

// Targets like their logits.
struct Truth {
  Truth(Value targets, std::optional<int64_t> ignore) {
    const Value marked = Cast(WithIgnored(targets, ignore), DType::kF32);
    counts = Equal(Equal(marked, kIgnored), 0);
    values = Where(counts, marked, 0);
  }

  Value values;  // 0 where they do not count.
  Value counts;
};

// The targets as i64, once they are known to suit the logits.
Value ClassTargets(std::string_view op, Value logits, Value targets) {
  Recorder& recorder = Recorder::At(logits, Caller());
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
  return Cast(targets, DType::kI64);
}

std::optional<Value> ClassWeights(Value logits, const std::vector<double>& weights) {
  if (weights.empty()) return std::nullopt;
  Recorder& recorder = Recorder::Current();
  if (std::ssize(weights) != logits.dim(-1))
    return recorder.Refuse("CrossEntropy has ", weights.size(), " class_weights for ", logits.dim(-1),
                           " classes");
  for (const double weight : weights) recorder.graph().Fail(CheckSetting("a class's weight", weight, 0));
  return recorder.Wrap(
      recorder.graph().AddConstant(Tensor::Of({std::ssize(weights)}, weights).Cast(DType::kF32)));
}

// 0 for those that are ignored. The labels have been checked.
Value WeightsOf(Value labels, Value weights) {
  Recorder& recorder = Recorder::Current();
  const ValueId picked =
      ops::Gather(recorder.graph(), recorder.Id(weights), recorder.Id(Maximum(labels, 0)), 0);
  return Where(Less(labels, 0), 0, recorder.Wrap(picked));
}

// Each row's logit at its label, or 0. The loss has this node already, so it costs nothing.
Value LogitsAt(Value logits, Value labels) {
  constexpr size_t kPicked = 2;
  Recorder& recorder = Recorder::At(logits, Caller());
  const ValueIds sums = recorder.graph().Add(ops::kClassSums, {recorder.Id(logits), recorder.Id(labels)},
                                             ops::ClassSumsAttrs{recorder.tensor_parts()}, 4);
  return Sum(recorder.Wrap(sums[kPicked]), {-1});
}

// By how much the cross-entropy with even targets exceeds that with the labels, summed over the rows. The
// logarithm of the softmax's sum cancels, which leaves the label's logit less the mean one.
Value ExcessOfEvenTargets(Value logits, Value labels) {
  const Value picked = LogitsAt(logits, labels);
  return Sum(Where(Equal(labels, kIgnored), 0, picked - Mean(Cast(logits, DType::kF32), {-1})));
}

Value SoftCrossEntropies(Value logits, Value targets, std::optional<Value> weights, double smoothing) {
  if (smoothing > 0) targets = targets * (1 - smoothing) + smoothing / static_cast<double>(logits.dim(-1));
  if (weights) targets = targets * *weights;
  Recorder& recorder = Recorder::At(logits, Caller());
  const auto [top, log_sum] = ops::LogSumExp(recorder.graph(), recorder.Id(logits), recorder.tensor_parts());
  // It cancels, but keeps large logits from costing digits.
  const Value shift = Detach(recorder.Wrap(top));
  const Value rest = recorder.Wrap(top) - shift + recorder.Wrap(log_sum);
  return rest * Sum(targets, {-1}, true) - Sum(targets * (Cast(logits, DType::kF32) - shift), {-1}, true);
}

// `term` is of a prediction and its target.
Value MeanOfPairs(const CustomOp& term, Value predictions, Value targets, Caller caller) {
  Recorder& recorder = Recorder::At(predictions, caller);
  const auto located = recorder.KeepLocation();
  if (predictions.shape() != targets.shape()) {
    return recorder.Refuse(term.name, " has predictions ", ToString(predictions.shape()), " and targets ",
                           ToString(targets.shape()), ", which must be of one shape");
  }
  return Mean(term({Cast(predictions, DType::kF32), Cast(targets, DType::kF32)}));
}

// Of equal logits, the earlier class ranks higher.
Value CountAmongTop(Value logits, Value labels, int64_t top) {
  const Value all = Cast(logits, DType::kF32);
  const Value own = Column(LogitsAt(logits, labels));
  const Value behind =
      Where(Less(Arange(logits.dim(-1)), Column(labels)), Less(all, own), LessEqual(all, own));
  const Value ahead = static_cast<double>(logits.dim(-1)) - Sum(behind, {-1});
  return Sum(Where(Less(labels, 0), 0, Cast(Less(ahead, static_cast<double>(top)), DType::kI64)));
}

void AddOverlaps(Value logits, Value labels, Outputs& outputs) {
  const Value classes = Arange(logits.dim(-1));
  const Value guess = Where(Less(labels, 0), kIgnored, ArgMax(logits, -1));
  const Axes pixels = ops::AxisRange(0, std::ssize(labels.shape()));
  const auto count = [&](Value chosen) { return Sum(Equal(Column(chosen), classes), pixels); };
  outputs[kIntersections] = count(Where(Equal(guess, labels), labels, kIgnored));
  outputs[kUnions] = count(guess) + count(labels) - outputs[kIntersections];
}

}  // namespace

Value CrossEntropy(Value logits, Value targets, const CrossEntropyOptions& options, Caller caller) {
  Recorder& recorder = Recorder::At(logits, caller);
  const auto located = recorder.KeepLocation();
  const double smoothing = options.label_smoothing;
  if (std::isnan(smoothing) || smoothing < 0 || smoothing > 1)
    return recorder.Refuse("CrossEntropy's label_smoothing is ", smoothing, ", but must be from 0 to 1");
  const bool soft = IsFloat(targets.dtype()) && targets.shape() == logits.shape();
  logits = ClassesLast(logits, options.class_axis);
  const std::optional<Value> weights = ClassWeights(logits, options.class_weights);
  if (soft) {
    if (options.ignore)
      return recorder.Refuse("CrossEntropy's targets are probabilities, so it has no label to ignore");
    const Value terms = SoftCrossEntropies(
        logits, Cast(ClassesLast(targets, options.class_axis), DType::kF32), weights, smoothing);
    return Mean(terms);
  }
  const Value labels = ClassTargets("CrossEntropy", logits, WithIgnored(targets, options.ignore));
  const Value terms = recorder.Wrap(ops::CrossEntropies(
      recorder.graph(), recorder.Id(logits), recorder.Id(labels), kIgnoredTarget, recorder.tensor_parts()));
  if (!weights) {
    const Value total =
        smoothing > 0 ? Sum(terms) + ExcessOfEvenTargets(logits, labels) * smoothing : Sum(terms);
    return total / Maximum(CountTargets(labels), 1);
  }
  const Value own = WeightsOf(labels, *weights);
  Value total = Sum(terms * own);
  if (smoothing > 0) {
    const Value even = -Mean(LogSoftmax(Cast(logits, DType::kF32), -1) * *weights, {-1});
    total = (1 - smoothing) * total + smoothing * Sum(Where(Equal(labels, kIgnored), 0, even));
  }
  return total / Where(Equal(Sum(own), 0), 1, Sum(own));
}

Value MeanSquaredError(Value predictions, Value targets, Caller caller) {
  const auto square = [](const Pair& x) { return (x[0] - x[1]) * (x[0] - x[1]); };
  return MeanOfPairs({"MeanSquaredError", square}, predictions, targets, caller);
}

Value MeanAbsoluteError(Value predictions, Value targets, Caller caller) {
  return MeanOfPairs({"MeanAbsoluteError", [](const Pair& x) { return Abs(x[0] - x[1]); }}, predictions,
                     targets, caller);
}

Value Huber(Value predictions, Value targets, double delta, Caller caller) {
  if (!(delta > 0 && std::isfinite(delta)))
    return Recorder::At(predictions, caller).Refuse("Huber's delta is ", delta, ", but must be above 0");
  const auto slope = [=](const Pair& x) { return Minimum(Maximum(x[0] - x[1], -delta), delta); };
  const auto term = [=](const Pair& x) {
    const Value clamped = slope(x);
    return clamped * (x[0] - x[1] - 0.5 * clamped);
  };
  const auto gradient = [=](const Pair& x, Value /*y*/, Value dy) {
    return Gradients{slope(x) * dy, -slope(x) * dy};
  };
  return MeanOfPairs({"Huber", term, gradient}, predictions, targets, caller);
}

Value BinaryCrossEntropy(Value logits, Value targets, Caller caller) {
  const auto term = [](const Pair& x) {
    const Value e = Exp(-Abs(x[0]));
    // For a small e, 1 + e would lose its digits.
    const Value rest = Where(Less(e, 0x1p-8), e * (1 - e * (0.5 - e / 3)), Log(1 + e));
    return Where(Less(x[0], 0), -x[1], 1 - x[1]) * x[0] + rest;
  };
  const auto gradient = [](const Pair& x, Value /*y*/, Value dy) {
    return Gradients{(Sigmoid(x[0]) - x[1]) * dy, -x[0] * dy};
  };
  return MeanOfPairs({"BinaryCrossEntropy", term, gradient}, logits, targets, caller);
}

Value Dice(Value logits, Value targets, const DiceOptions& options, Caller caller) {
  Recorder& recorder = Recorder::At(logits, caller);
  const auto located = recorder.KeepLocation();
  if (logits.shape().size() < 3)
    return recorder.Refuse("Dice has logits ", ToString(logits.shape()),
                           ", but needs samples, classes and an axis to sum over");
  const bool masks = targets.shape() == logits.shape();
  logits = ClassesLast(Cast(logits, DType::kF32), options.class_axis);
  Value truth;
  Value counts;
  if (masks) {
    const Truth given(ClassesLast(targets, options.class_axis), options.ignore);
    truth = given.values;
    counts = given.counts;
  } else {
    const Value labels = Column(ClassTargets("Dice", logits, WithIgnored(targets, options.ignore)));
    truth = Cast(Equal(labels, Arange(logits.dim(-1))), DType::kF32);
    counts = LessEqual(0, labels);
  }
  const Value guess = Where(counts, masks ? Sigmoid(logits) : Softmax(logits, -1), 0);
  const Axes pixels = ops::AxisRange(1, std::ssize(logits.shape()) - 1);
  return Mean(1 - (2 * Sum(guess * truth, pixels) + 1) / (Sum(guess + truth, pixels) + 1));
}

Outputs Classification(const Scope& scope, Value logits, Value targets, CrossEntropyOptions options) {
  Recorder& recorder = Recorder::At(scope);
  const auto located = recorder.KeepLocation();
  if (recorder.differentiates()) return {{kLoss, CrossEntropy(logits, targets, options)}};
  options.label_smoothing = 0;
  Outputs outputs{{kLoss, CrossEntropy(logits, targets, options)}};
  const bool soft = IsFloat(targets.dtype());
  logits = ClassesLast(logits, options.class_axis);
  const Value labels =
      soft ? ArgMax(targets, options.class_axis) : Cast(WithIgnored(targets, options.ignore), DType::kI64);
  outputs[kCount] = CountTargets(labels);
  outputs[kCorrect] = CountCorrect(logits, labels);
  if (const std::optional<Value> weights = ClassWeights(logits, options.class_weights); weights && !soft)
    outputs[absl::StrCat(kLoss, kCountSuffix)] = Sum(WeightsOf(labels, *weights));
  constexpr int64_t kTop = 5;
  if (labels.shape().size() == 1 && logits.dim(-1) > kTop)
    outputs[kCorrectOfFive] = CountAmongTop(logits, labels, kTop);
  if (labels.shape().size() > 2) AddOverlaps(logits, labels, outputs);
  return outputs;
}

Outputs BinaryClassification(const Scope& scope, Value logits, Value targets, const BinaryOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const auto located = recorder.KeepLocation();
  if (logits.shape() != targets.shape())
    return {{kLoss, BinaryCrossEntropy(logits, targets)}};  // Which refuses them.
  const Truth truth(targets, options.ignore);
  const Value count = Sum(truth.counts);
  // An element that is ignored becomes a sure no, whose loss is 0.
  constexpr double kSureNo = -200;
  const Value counted = Where(truth.counts, logits, kSureNo);
  const auto elements = static_cast<double>(ElementCount(targets.shape()));
  Outputs outputs{{kLoss, BinaryCrossEntropy(counted, truth.values) * (elements / Maximum(count, 1))}};
  if (recorder.differentiates()) return outputs;
  const Value guess = Less(0, counted);
  const Value is = Less(0.5, truth.values);
  outputs[kCount] = count;
  outputs[kCorrect] = Sum(Where(truth.counts, Cast(Equal(guess, is), DType::kI64), 0));
  if (!options.class_axis) return outputs;
  const auto of_each_class = [&](Value chosen) {
    return Sum(ClassesLast(Cast(chosen, DType::kI64), *options.class_axis),
               ops::AxisRange(0, std::ssize(logits.shape()) - 1));
  };
  outputs[kIntersections] = of_each_class(Where(guess, Cast(is, DType::kI64), 0));
  outputs[kUnions] = of_each_class(guess) + of_each_class(is) - outputs[kIntersections];
  return outputs;
}

Value CountTargets(Value targets, Caller caller) {
  const Operand ignored(Equal({Cast({targets, caller}, DType::kI64), caller}, kIgnored), caller);
  return Sum({Equal(ignored, 0), caller});
}

Value CountCorrect(Value logits, Value targets, Caller caller) {
  const auto located = Recorder::At(logits, caller).KeepLocation();
  const Value labels = ClassTargets("CountCorrect", logits, targets);
  if (!IsFloat(logits.dtype())) return Sum({Equal({ArgMax({logits, caller}, -1), caller}, labels), caller});
  Recorder& recorder = Recorder::At(logits, caller);
  const ValueId correct =
      ops::AreBest(recorder.graph(), recorder.Id(logits), recorder.Id(labels), recorder.tensor_parts());
  return Sum({recorder.Wrap(correct), caller});
}

}  // namespace sluice
