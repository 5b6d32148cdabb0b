#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// An f32 holds every position below this.
constexpr int64_t kMaxResampledSide = int64_t{1} << 24;

absl::StatusOr<Types> InferResample(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  RETURN_IF_ERROR(CheckFloatType("the image", x));
  return Types{{x.dtype, {x.shape[0], x.shape[1], spec.inputs[1].shape[0], spec.inputs[2].shape[0]}}};
}

ValueIds ResampleGradient(Graph& graph, const GradientRequest& request) {
  const ValueIds& in = request.node.inputs;
  ValueIds grads(in.size(), kNoValue);
  grads[0] = graph.Add(kResample, {request.output_grads[0], in[3], in[4], in[1], in[2]});
  return grads;
}

Signatures SplitImages(const KernelSpec& spec, const Parts& parts) {
  Signatures signatures = SplitSamplesOrChannels(spec, parts);
  for (Signature& signature : signatures)
    std::fill(signature.inputs.begin() + 1, signature.inputs.end(), kBroadcast);
  return signatures;
}

void ResampleLayouts(KernelSpec& spec, const Target& target) {
  kUpsample.layouts(spec, target);
  for (size_t table = 1; table < spec.inputs.size(); ++table) spec.inputs[table].layout = Layout();
}

Taps Transposed(const Taps& taps, int64_t sources) {
  Taps transposed(sources);
  for (int64_t result = 0; result < std::ssize(taps); ++result) {
    for (const auto& [source, weight] : taps[result]) transposed[source].emplace_back(result, weight);
  }
  return transposed;
}

ValueId TableOf(Graph& graph, const Taps& taps, int64_t sources) {
  int64_t width = 1;
  for (const auto& own : taps) {
    if (!own.empty()) width = std::max(width, std::ranges::max(own).first - std::ranges::min(own).first + 1);
  }
  const Tensor table(DType::kF32, {std::ssize(taps), 1 + width});
  for (float* row = table.values<float>().data(); const auto& own : taps) {
    const int64_t first = own.empty() ? 0 : std::min(std::ranges::min(own).first, sources - width);
    row[0] = static_cast<float>(first);
    for (const auto& [source, weight] : own) row[1 + source - first] += static_cast<float>(weight);
    row += 1 + width;
  }
  return graph.AddConstant(table);
}

}  // namespace

const OpDef kResample{.name = "resample",
                      .precision = PrecisionClass::kAny,
                      .infer = InferResample,
                      .gradient = ResampleGradient,
                      .signatures = SplitImages,
                      .layouts = ResampleLayouts};

ValueId Resample(Graph& graph, ValueId x, const Taps& rows, const Taps& columns) {
  const Shape shape = graph.shape(x);
  const auto fits = [](int64_t side) { return side >= 1 && side <= kMaxResampledSide; };
  if (shape.size() != 4 ||
      !std::ranges::all_of(Shape{shape[2], shape[3], std::ssize(rows), std::ssize(columns)}, fits)) {
    graph.Fail(Invalid("the image ", ToString(shape),
                       " must be [N,C,H,W], with sides from 1 to 2^24 before and after"));
    return kNoValue;
  }
  return graph.Add(kResample, {x, TableOf(graph, rows, shape[2]), TableOf(graph, columns, shape[3]),
                               TableOf(graph, Transposed(rows, shape[2]), std::ssize(rows)),
                               TableOf(graph, Transposed(columns, shape[3]), std::ssize(columns))});
}

}  // namespace sluice::ops
