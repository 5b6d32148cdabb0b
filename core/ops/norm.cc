#include "core/ops/norm.h"

#include <cmath>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferRowNorm(const KernelSpec& spec) {
  const auto& [eps, centered, narrow] = spec.attrs.As<RowNormAttrs>();
  const std::string_view name = centered ? "LayerNorm" : "RmsNorm";
  const TensorType& x = spec.inputs[0];
  RETURN_IF_ERROR(CheckFloatType(absl::StrCat(name, " input"), x));
  if (x.rank() == 0) return Invalid(name, " input is a scalar, but must have an axis to normalise");
  if (!std::isfinite(eps) || eps < 0)
    return Invalid(name, " eps is ", eps, ", but must be finite and not negative");
  const TensorType row{DType::kF32, {x.shape.back()}};
  for (const size_t i : {1, 2}) {
    if (spec.inputs[i] != row) {
      return Invalid(name, " input ", ToString(x.shape), " needs weights of ", ToString(row), ", not ",
                     ToString(spec.inputs[i]));
    }
  }
  return Types{{narrow.value_or(x.dtype), x.shape}};
}

absl::StatusOr<Types> InferRowNormGrad(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[1];
  const TensorType row{DType::kF32, {x.shape.back()}};
  Types outputs{{x.dtype, x.shape}, row, row};
  if (const std::optional<DType> narrow = spec.attrs.As<RowNormAttrs>().narrow)
    outputs.push_back({*narrow, x.shape});
  return outputs;
}

// The first output, over those of `inputs` that have its type.
std::vector<InPlace> OverLike(const KernelSpec& spec, std::initializer_list<size_t> inputs) {
  std::vector<InPlace> pairs;
  for (const size_t input : inputs) {
    if (input < spec.inputs.size() && spec.inputs[input].dtype == spec.outputs[0].dtype)
      pairs.push_back({0, input});
  }
  return pairs;
}

ValueIds RowNormGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  return graph.Add(kRowNormGrad, {request.output_grads[0], node.inputs[0], node.inputs[1]}, node.attrs, 3);
}

Signatures RowNormShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures;
  for (int64_t dim = 0; dim + 1 < spec.inputs[0].rank(); ++dim) {
    const Placement rows = Placement::Split(dim);
    signatures.push_back(spec.op == &kRowNorm
                             ? Signature{{rows, kBroadcast, kBroadcast}, {rows}}
                             : Signature{{rows, rows, kBroadcast}, {rows, kPartial, kPartial}});
  }
  return signatures;
}

ValueId AddNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps, bool centered) {
  const Shape shape = graph.shape(x);
  const auto weight = [&](ValueId given, double neutral) {
    if (given == kNoValue) return Fill(graph, {shape.empty() ? 0 : shape.back()}, DType::kF32, neutral);
    return IsFloat(graph.type(given).dtype) ? Convert(graph, given, DType::kF32) : given;
  };
  return graph.Add(kRowNorm, {x, weight(gamma, 1), weight(beta, 0)}, RowNormAttrs{eps, centered});
}

}  // namespace

const OpDef kRowNorm{.name = "row_norm",
                     .attrs = &kAttrsType<RowNormAttrs>,
                     .precision = PrecisionClass::kAny,
                     .infer = InferRowNorm,
                     .gradient = RowNormGradient,
                     .signatures = RowNormShardings,
                     .in_place = [](const KernelSpec& spec) { return OverLike(spec, {0}); },
                     .streams = [](const KernelSpec&) { return Streams{{0}, {0}}; }};
const OpDef kRowNormGrad{.name = "row_norm_grad",
                         .attrs = &kAttrsType<RowNormAttrs>,
                         .precision = PrecisionClass::kAny,
                         .infer = InferRowNormGrad,
                         .signatures = RowNormShardings,
                         .in_place = [](const KernelSpec& spec) { return OverLike(spec, {3, 0, 1}); },
                         .streams = [](const KernelSpec&) { return Streams{{0, 1, 3}, {0, 3}}; }};

ValueId LayerNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps) {
  return AddNorm(graph, x, gamma, beta, eps, /*centered=*/true);
}

ValueId RmsNorm(Graph& graph, ValueId x, ValueId gamma, double eps) {
  return AddNorm(graph, x, gamma, kNoValue, eps, /*centered=*/false);
}

}  // namespace sluice::ops
