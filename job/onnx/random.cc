// Operators that draw random numbers. They follow the job's seed, not their own.

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

Lowered Dropout(Call& call) {
  double ratio = 0;
  // PyTorch can export dropout only switched on for good, and such a file must serve as well as train. Until
  // opset 12, no file had a switch, and PyTorch leaves it out where attention drops its weights.
  const bool has_switch = call.opset() >= 12;
  if (call.training() || call.is_lossless() ||
      (call.recorder().predicting() && !call.from_pytorch() && has_switch)) {
    ASSIGN_OR_RETURN(const double active,
                     call.Number(2, "the training mode", has_switch && !call.from_pytorch() ? 0 : 1));
    if (active != 0) {
      ASSIGN_OR_RETURN(ratio, call.Number(1, "the ratio", 0.5));
    }
  }
  if (!(ratio >= 0 && ratio <= 1)) return Invalid("the ratio is ", ratio, ", but must be from 0 to 1");
  const DType mask_type = call.opset() < 10 ? call.dtype(0) : DType::kBool;
  if (ratio == 0)
    return ValueIds{call.input(0),
                    call.Wants(1) ? ops::Fill(call.graph(), call.shape(0), mask_type, 1) : kNoValue};
  const ValueId kept =
      call.Map({call.recorder().Uniform(call.shape(0))}, [&](const Scalars& x) { return ratio <= x[0]; });
  const double gain = ratio < 1 ? 1 / (1 - ratio) : 0;
  const auto drop = [&](const Scalars& x) { return Select(x[0], x[1] * gain, x[1].Like(0)); };
  return ValueIds{call.Map({kept, call.input(0)}, drop), call.Convert(kept, mask_type)};
}

template <bool kNormal>
Lowered RandomNumbers(Call& call) {
  const DType dtype = call.Type("dtype", call.dtype(0));
  if (!IsFloat(dtype)) return Invalid("its result would be ", NameOf(dtype), ", but must be floats");
  const Recorder::Draw draw = call.recorder().NextDraw();
  const ValueId drawn =
      ops::Random(call.graph(), call.Ints("shape", call.shape(0)), draw.key, kNormal, draw.step);
  const double offset = call.Float(kNormal ? "mean" : "low");
  const double scale = kNormal ? call.Float("scale", 1) : call.Float("high", 1) - offset;
  return ValueIds{call.Map({drawn}, [&](const Scalars& x) { return Cast(offset + scale * x[0], dtype); })};
}

Lowered Bernoulli(Call& call) {
  return ValueIds{call.Map({call.recorder().Uniform(call.shape(0)), call.input(0)}, [&](const Scalars& x) {
    return Cast(x[0] < Cast(x[1], DType::kF32), call.Type("dtype", call.dtype(0)));
  })};
}

// A sample is the number of classes whose running sum it has passed.
Lowered Multinomial(Call& call) {
  const Shape shape = call.shape(0);
  if (shape.size() != 2 || shape[1] < 1)
    return Invalid("the input ", ToString(shape), " must be [N,classes]");
  Graph& graph = call.graph();
  const int64_t samples = call.Int("sample_size", 1);
  const ValueId chances =
      ops::Softmax(graph, call.Convert(call.input(0), DType::kF32), 1, SoftmaxForm::kPlain);
  const ValueId sums = call.Reshape(ops::CumSum(graph, chances, 1), {shape[0], 1, shape[1]});
  const ValueId passed = call.Map(
      {call.recorder().Uniform({shape[0], samples, 1}), sums, ops::Part(graph, sums, 2, shape[1] - 1, 1)},
      [](const Scalars& x) { return Cast(x[1] / x[2] <= x[0], DType::kI64); });
  const ValueId counts = call.Reshape(ops::Reduce(graph, ops::kReduceSum, passed, {2}), {shape[0], samples});
  return ValueIds{call.Convert(counts, call.Type("dtype", DType::kI32))};
}

}  // namespace

std::vector<Operator> RandomOperators() {
  return {
      {"Bernoulli", "n", Bernoulli, "dtype:e seed:f"},
      {"Dropout", "x|ee", Dropout, "seed:i", 2},
      {"Multinomial", "n", Multinomial, "dtype:e sample_size:i seed:f"},
      {"RandomNormal", "", RandomNumbers<true>, "dtype:e mean:f scale:f seed:f shape:!I"},
      {"RandomNormalLike", "t", RandomNumbers<true>, "dtype:e mean:f scale:f seed:f"},
      {"RandomUniform", "", RandomNumbers<false>, "dtype:e high:f low:f seed:f shape:!I"},
      {"RandomUniformLike", "t", RandomNumbers<false>, "dtype:e high:f low:f seed:f"},
  };
}

}  // namespace sluice::onnx
