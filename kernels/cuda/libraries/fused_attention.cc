// cuDNN recognises attention by its graph. These are the graphs that NVIDIA's cudnn-frontend builds,
// operation for operation, and the limits are those that it checks. Its statistics are our log sums.
#include "kernels/cuda/libraries/fused_attention.h"

#include <glog/logging.h>

#include <limits>

#include "core/ops/attention.h"
#include "core/ops/ops.h"
#include "kernels/cuda/libraries/attention_places.h"
#include "kernels/cuda/libraries/cudnn_operations.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/target.h"

namespace sluice::cuda {
namespace {

using Form = OperationGraph::Form;
using Tensor = OperationGraph::Tensor;

// Empty if there is none.
std::string_view ObjectionToCudnn(const Preparation& preparation) {
  constexpr int kHopper = 90;
  constexpr int64_t kTile = 128;
  const KernelSpec spec = ops::Unstacked(preparation.spec);
  if (const std::string_view objection = ObjectionToFusing(spec); !objection.empty()) return objection;
  if (cudnnGetVersion() < 91002) return "cuDNN is older than 9.10.2";
  if (spec.inputs[0].shape[3] > 128 && preparation.architecture != kHopper)
    return "cuDNN takes a head size above 128 only on sm_90";
  if (spec.op != &ops::kAttentionGrad) return "";
  const int64_t queries = spec.inputs[0].shape[2];
  const int64_t keys = spec.inputs[1].shape[2];
  if (cudnnGetVersion() <= 91500 && keys % kTile != 0)
    return "up to 9.15.0, cuDNN needs a mask for a ragged tile";
  // Its kernel then takes the zeros after the last key for keys, and exp(0 - log sum) overflows if all of a
  // row's scores are low. A causal mask hides those zeros only from the queries before them.
  const bool sees_past_keys = !spec.attrs.As<ops::AttentionAttrs>().causal || queries > keys;
  if (preparation.architecture == kHopper && keys % kTile == kTile / 2 && sees_past_keys)
    return "on sm_90, cuDNN's gradient may be NaN if the keys end in half a tile";
  if (queries == 1) return "cuDNN's gradient may be NaN for one query";
  if (spec.attrs.As<ops::Rounding>().repeatable && preparation.architecture > kHopper)
    return "after sm_90, cuDNN's gradient may not repeat its bits";
  return "";
}

// One f32 for each query.
Form PerQuery(const TensorType& q) {
  return Form::Of({DType::kF32, {q.shape[0], q.shape[1], q.shape[2], 1}});
}

Form FormAt(const TensorType& type, const HeadsPlace& place) {
  return {type.dtype, type.shape, place.strides};
}

Tensor HeadsIn(OperationGraph& graph, const AttentionPlaces& places, size_t number, bool transposed = false) {
  const HeadsPlace place = places.Input(number);
  const Form form = FormAt(places.spec().inputs[number], place);
  return graph.Input(place.number, transposed ? form.Transposed() : form, place.offset);
}

Tensor HeadsOut(OperationGraph& graph, const AttentionPlaces& places, size_t number) {
  const HeadsPlace place = places.Output(number);
  return graph.Output(place.number, FormAt(places.spec().outputs[number], place), place.offset);
}

Tensor Mask(OperationGraph& graph, const KernelSpec& spec, const Tensor& scores) {
  if (!spec.attrs.As<ops::AttentionAttrs>().causal) return scores;
  const Tensor seen =
      graph.Pointwise(CUDNN_POINTWISE_CMP_GE, {graph.Index(scores, 2), graph.Index(scores, 3)},
                      graph.Virtual(scores.form.As(DType::kBool)));
  return graph.Pointwise(CUDNN_POINTWISE_BINARY_SELECT,
                         {scores, graph.Constant(-std::numeric_limits<float>::infinity()), seen});
}

void DescribeAttention(OperationGraph& graph, const AttentionPlaces& places) {
  using enum AttentionPlaces::Role;
  const KernelSpec& spec = places.spec();
  const Tensor q = HeadsIn(graph, places, kQueries);
  const Tensor k_transposed = HeadsIn(graph, places, kKeys, /*transposed=*/true);
  const Tensor v = HeadsIn(graph, places, kValues);
  const Tensor scale = graph.Constant(static_cast<float>(spec.attrs.As<ops::AttentionAttrs>().scale));

  const Tensor scores =
      Mask(graph, spec, graph.Pointwise(CUDNN_POINTWISE_MUL, {graph.MatMul(q, k_transposed), scale}));
  const Tensor most = graph.Reduce(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Tensor weights =
      graph.Pointwise(CUDNN_POINTWISE_EXP, {graph.Pointwise(CUDNN_POINTWISE_SUB, {scores, most})});
  const Tensor sums = graph.Reduce(CUDNN_REDUCE_TENSOR_ADD, weights);
  const Tensor logs = graph.Pointwise(CUDNN_POINTWISE_LOG, {sums});
  graph.Pointwise(CUDNN_POINTWISE_ADD, {most, logs}, graph.Output(1, PerQuery(spec.inputs[0])));
  const Tensor probabilities =
      graph.Pointwise(CUDNN_POINTWISE_DIV, {weights, sums}, graph.Virtual(weights.form.As(q.form.dtype)));
  graph.MatMul(probabilities, v, HeadsOut(graph, places, 0));
}

void DescribeGradient(OperationGraph& graph, const AttentionPlaces& places) {
  using enum AttentionPlaces::Role;
  const KernelSpec& spec = places.spec();
  const Tensor q = HeadsIn(graph, places, kQueries);
  const Tensor k_transposed = HeadsIn(graph, places, kKeys, /*transposed=*/true);
  const Tensor v_transposed = HeadsIn(graph, places, kValues, /*transposed=*/true);
  const Tensor y = HeadsIn(graph, places, kResult);
  const Tensor log_sums = graph.Input(places.Input(kLogSums).number, PerQuery(spec.inputs[0]));
  const Tensor dy = HeadsIn(graph, places, kResultGradient);
  const Tensor scale = graph.Constant(static_cast<float>(spec.attrs.As<ops::AttentionAttrs>().scale));
  const auto output = [&](size_t i) { return HeadsOut(graph, places, i); };
  const auto times = [&](const Tensor& a, const Tensor& b) {
    return graph.Pointwise(CUDNN_POINTWISE_MUL, {a, b});
  };
  const auto minus = [&](const Tensor& a, const Tensor& b) {
    return graph.Pointwise(CUDNN_POINTWISE_SUB, {a, b});
  };
  const Form wide_queries = Form::Of({DType::kF32, q.form.shape});

  const Tensor terms = graph.Pointwise(CUDNN_POINTWISE_MUL, {dy, y}, graph.Virtual(wide_queries));
  const Tensor dots = graph.Reduce(CUDNN_REDUCE_TENSOR_ADD, terms);
  // The constant is the share that dropout keeps.
  const Tensor kept = graph.Constant(1);
  const Tensor means = graph.Pointwise(CUDNN_POINTWISE_MUL, {dots, kept}, graph.Scratch(log_sums.form));

  const Tensor shifted = minus(times(graph.MatMul(q, k_transposed), scale), log_sums);
  const Tensor probabilities = graph.Pointwise(CUDNN_POINTWISE_EXP, {Mask(graph, spec, shifted)});
  graph.MatMul(graph.Transpose(probabilities, q.form.dtype), dy, output(2));

  const Tensor slopes = times(times(minus(graph.MatMul(dy, v_transposed), means), probabilities), scale);
  graph.MatMul(graph.Transpose(slopes, q.form.dtype), q, output(1));

  const Tensor k = graph.Transpose(k_transposed, DType::kF32);
  if (spec.attrs.As<ops::Rounding>().repeatable) {
    graph.MatMul(slopes, k, output(0));
  } else {
    // This asks for the faster kernel, whose blocks add to dq in any order. No note of the engine says so.
    graph.Pointwise(CUDNN_POINTWISE_IDENTITY, {graph.MatMul(slopes, k, graph.Scratch(wide_queries))},
                    output(0));
  }
}

}  // namespace

absl::StatusOr<Launcher> PrepareFusedAttention(const Preparation& preparation) {
  if (const std::string_view objection = ObjectionToCudnn(preparation); !objection.empty()) {
    LogChoice(preparation.spec, absl::StrCat("takes our kernel: ", objection));
    return Launcher();
  }
  OperationGraph graph(preparation);
  (preparation.spec.op == &ops::kAttentionGrad ? DescribeGradient : DescribeAttention)(
      graph, AttentionPlaces(preparation.spec));
  const absl::StatusOr<std::vector<Candidate>> engines = graph.Engines();
  // Not timed: each of these engines is compiled as its plan is built.
  absl::StatusOr<Launcher> launcher = engines.ok() ? FirstThatRuns(preparation, *engines) : engines.status();
  if (IsFinal(launcher.status())) return launcher;
  LogChoice(preparation.spec, absl::StrCat("takes our kernel: ", launcher.status().message()));
  // The command shows no lower severity.
  LOG(ERROR) << "cuDNN does not run " << preparation.spec.op->name << " of "
             << ToString(preparation.spec.inputs[0])
             << ", so a slower kernel does: " << launcher.status().message();
  return Launcher();
}

}  // namespace sluice::cuda
