#include "job/nn/transformer.h"

#include <algorithm>
#include <cmath>

#include "core/ops/attention.h"
#include "core/ops/build.h"
#include "core/ops/norm.h"
#include "job/custom_op.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice::nn {
namespace {

// A norm's scale or shift, if it is `wanted`.
ValueId PerFeature(const Scope& scope, Value x, bool wanted, std::string_view name, double first) {
  if (!wanted) return kNoValue;
  return Recorder::At(scope).Id(scope.Parameter(name, {x.dim(-1)}, Initializer::Constant(first)));
}

}  // namespace

Value Embedding(const Scope& scope, Value ids, int64_t count, int64_t width,
                const EmbeddingOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const ValueId indices = recorder.Id(ids);
  if (IsFloat(ids.dtype()) || ids.dtype() == DType::kBool)
    return recorder.Refuse("Embedding's ids are ", NameOf(ids.dtype()), ", but must be integers");
  if (count < 1 || width < 1)
    return recorder.Refuse("Embedding has ", count, " rows of width ", width, "; both must be positive");
  if (options.padding && (*options.padding < 0 || *options.padding >= count))
    return recorder.Refuse("Embedding's padding is ", *options.padding, ", but must be one of its ", count,
                           " rows");
  // So that only the rows that are read need be widened.
  const ValueId table =
      recorder.AsStored(scope.Parameter("weight", {count, width}, options.weight_initializer), "weight");
  if (!recorder.graph().status().ok()) return {};
  recorder.RequireIndices(indices, count, /*from_end=*/false);
  const Value rows = recorder.Wrap(
      ops::Convert(recorder.graph(), ops::Gather(recorder.graph(), table, indices, 0), DType::kF32));
  if (!options.padding || !recorder.differentiates()) return rows;
  const auto located = recorder.KeepLocation();
  Shape column = ids.shape();
  column.push_back(1);
  const CustomOp padded{.name = "padding",
                        .forward = [](const std::vector<Value>& in) { return in[0] * 1; },
                        .gradient = [](const std::vector<Value>& in, Value /*y*/,
                                       Value dy) { return Gradients{Where(in[1], 0, dy), std::nullopt}; }};
  return padded({rows, Reshape(Equal(ids, static_cast<double>(*options.padding)), column)});
}

Value LayerNorm(const Scope& scope, Value x, const LayerNormOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const ValueId input = recorder.Id(x);
  const ValueId gamma = PerFeature(scope, x, options.weight, "weight", 1);
  const ValueId beta = PerFeature(scope, x, options.bias, "bias", 0);
  return recorder.Wrap(ops::LayerNorm(recorder.graph(), input, gamma, beta, options.eps));
}

Value RmsNorm(const Scope& scope, Value x, const RmsNormOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const ValueId input = recorder.Id(x);
  const ValueId gamma = PerFeature(scope, x, options.weight, "weight", 1);
  return recorder.Wrap(ops::RmsNorm(recorder.graph(), input, gamma, options.eps));
}

Value Gelu(Value x, GeluForm form, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  if (!IsFloat(x.dtype()))
    return recorder.Refuse("Gelu's input is ", NameOf(x.dtype()), ", but must be floats");
  return recorder.Wrap(ops::Map(recorder.graph(), {input}, [form](const ops::Scalars& v) {
    return ops::Gelu(v[0], form == GeluForm::kTanh);
  }));
}

Value Attention(const Scope& scope, Value q, Value k, Value v, const AttentionOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  const ValueIds inputs{recorder.Id(q), recorder.Id(k), recorder.Id(v)};
  if (!(options.dropout >= 0 && options.dropout <= 1))
    return recorder.Refuse("Attention's dropout is ", options.dropout, ", but must be from 0 to 1");
  const auto id_of = [&](const std::optional<Value>& value) {
    return value ? recorder.Id(*value) : kNoValue;
  };
  ops::AttentionOptions settings{
      .scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(std::max<int64_t>(q.dim(-1), 1)))),
      .causal = options.causal,
      .window = options.window,
      .query_segments = id_of(options.query_segments),
      .key_segments = id_of(options.key_segments),
      .offsets = id_of(options.offsets)};
  if (!recorder.graph().status().ok()) return {};
  if (recorder.training() && options.dropout > 0) {
    const Recorder::Draw draw = recorder.NextDraw();
    settings.dropout = options.dropout;
    settings.key = draw.key;
    settings.step = draw.step;
  }
  return recorder.Wrap(ops::Attention(recorder.graph(), inputs[0], inputs[1], inputs[2], settings));
}

}  // namespace sluice::nn
