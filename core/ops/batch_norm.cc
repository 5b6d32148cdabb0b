#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// What an operand of the four ops holds, from which its layout and sharding follow.
enum class Holds : uint8_t {
  kSamples,      // Like x.
  kGroupTotals,  // [G,2,C], complete.
  kGroupSums,    // [G,2,C], over the samples here.
  kChannels,     // [C], complete.
  kChannelSums,  // [C], over the samples here.
  kGroupShares,  // [C], over the groups here.
};

struct Operands {
  std::vector<Holds> inputs;
  std::vector<Holds> outputs;
};

Operands OperandsOf(const KernelSpec& spec) {
  using enum Holds;
  Operands operands;
  if (spec.op == &kBatchMoments) {
    operands = {{kSamples}, {kGroupSums}};
  } else if (spec.op == &kBatchNorm) {
    operands = {{kSamples, kGroupTotals, kChannels, kChannels}, {kSamples, kGroupShares, kGroupShares}};
  } else if (spec.op == &kBatchNormGradSums) {
    operands = {{kSamples, kSamples, kGroupTotals}, {kGroupSums, kChannelSums, kChannelSums}};
  } else {
    operands = {{kSamples, kSamples, kGroupTotals, kChannels, kGroupTotals}, {kSamples}};
  }
  // The optional operands are all like x, or else a gradient's gamma and beta.
  const bool remakes_relu = spec.op != &kBatchNorm && spec.attrs.As<BatchNormAttrs>().relu;
  operands.inputs.resize(spec.inputs.size(), remakes_relu ? kChannels : kSamples);
  operands.outputs.resize(spec.outputs.size(), kSamples);
  return operands;
}

Shape GroupShape(const KernelSpec& spec) {
  return {std::ssize(spec.attrs.As<BatchNormAttrs>().rows), 2, spec.inputs[0].shape[1]};
}

absl::StatusOr<Types> InferMoments(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  RETURN_IF_ERROR(CheckFloatType("BatchNorm input", x));
  if (x.rank() < 2) return Invalid("BatchNorm input is ", ToString(x), ", but must be [N,C,...]");
  return Types{{DType::kF64, GroupShape(spec)}};
}

absl::StatusOr<Types> InferNorm(const KernelSpec& spec) {
  const Shape& x = spec.inputs[0].shape;
  const TensorType channels{DType::kF32, {x[1]}};
  for (const size_t i : {2, 3}) {
    if (spec.inputs[i] != channels) {
      return Invalid("BatchNorm input ", ToString(x), " needs weights of ", ToString(channels), ", not ",
                     ToString(spec.inputs[i]));
    }
  }
  return Types{{spec.inputs[0].dtype, x}, channels, channels};
}

absl::StatusOr<Types> InferGradSums(const KernelSpec& spec) {
  const Shape& x = spec.inputs[0].shape;
  Types outputs{{DType::kF32, GroupShape(spec)}, {DType::kF32, {x[1]}}, {DType::kF32, {x[1]}}};
  if (spec.inputs.size() > 3 && !spec.attrs.As<BatchNormAttrs>().relu)
    outputs.push_back({spec.inputs[0].dtype, x});
  return outputs;
}

// The whole gradient of x, through the moments too, which is why those pass none back themselves.
ValueIds BatchNormGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  ValueIds grads(node.inputs.size(), kNoValue);
  ValueId dz = request.output_grads[0];
  if (dz == kNoValue) return grads;
  const BatchNormAttrs& forward = node.attrs.As<BatchNormAttrs>();
  if (forward.relu) dz = Map(graph, ScalarOp::kReluGrad, {dz, node.outputs[0]});

  const ValueId x = node.inputs[0];
  const ValueId moments = node.inputs[1];
  const BatchNormAttrs attrs{forward.rows, forward.counts, forward.eps};
  const ValueIds sums = graph.Add(kBatchNormGradSums, {dz, x, moments}, attrs, 3);
  if (request.wanted[0])
    grads[0] = graph.Add(kBatchNormGradInput, {dz, x, moments, node.inputs[2], sums[0]}, attrs);
  grads[2] = sums[1];
  grads[3] = sums[2];
  if (grads.size() > 4) grads[4] = dz;
  return grads;
}

// Whether each of the shares is the next few groups, and as many as any other.
bool HoldWholeGroups(const Shape& shares, const Shape& groups) {
  if (groups.size() % shares.size() != 0) return false;
  Shape sums(shares.size(), 0);
  for (size_t group = 0; group < groups.size(); ++group)
    sums[group / (groups.size() / shares.size())] += groups[group];
  return sums == shares;
}

Signature SplitChannels(const Operands& operands) {
  const auto place = [](const std::vector<Holds>& all) {
    std::vector<Placement> placements;
    for (const Holds holds : all) {
      const bool by_group = holds == Holds::kGroupTotals || holds == Holds::kGroupSums;
      placements.push_back(holds == Holds::kSamples ? kSplitChannels : Placement::Split(by_group ? 2 : 0));
    }
    return placements;
  };
  return {place(operands.inputs), place(operands.outputs)};
}

// Samples may be split too. Then either the ranks share one group, or each holds some whole.
Signatures BatchNormShardings(const KernelSpec& spec, const Parts& parts) {
  const Shape& rows = spec.attrs.As<BatchNormAttrs>().rows;
  const int64_t samples = spec.inputs[0].shape[0];
  const bool shared = rows == NestedShares(samples, {parts.begin(), parts.end() - 1});
  const Operands operands = OperandsOf(spec);
  if (!shared && !HoldWholeGroups(NestedShares(samples, parts), rows)) return {SplitChannels(operands)};
  const auto place = [&](const std::vector<Holds>& operands) {
    std::vector<Placement> placements;
    for (const Holds holds : operands) {
      switch (holds) {
        case Holds::kSamples:
          placements.push_back(kSplitBatch);
          break;
        case Holds::kGroupTotals:
          placements.push_back(shared ? kBroadcast : kSplitBatch);
          break;
        case Holds::kGroupSums:
          placements.push_back(shared ? kPartial : kSplitBatch);
          break;
        case Holds::kChannels:
          placements.push_back(kBroadcast);
          break;
        case Holds::kChannelSums:
          placements.push_back(kPartial);
          break;
        case Holds::kGroupShares:
          placements.push_back(shared ? kBroadcast : kPartial);
          break;
      }
    }
    return placements;
  };
  return {{place(operands.inputs), place(operands.outputs)}, SplitChannels(operands)};
}

void KeepGroups(Attrs& attrs, const Box& x, const Box& moments) {
  BatchNormAttrs& own = attrs.As<BatchNormAttrs>();
  for (Shape* list : {&own.rows, &own.counts}) {
    const auto first = list->begin() + moments.starts[0];
    *list = Shape(first, first + moments.shape[0]);
  }
  if (moments.shape[0] == 1) own.rows = {x.shape[0]};
}

void LocalizeMoments(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& outputs) {
  KeepGroups(attrs, inputs[0], outputs[0]);
}
void LocalizeNorm(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  KeepGroups(attrs, inputs[0], inputs[1]);
}
void LocalizeGradient(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& /*outputs*/) {
  KeepGroups(attrs, inputs[0], inputs[2]);
}

void BatchNormLayouts(KernelSpec& spec, const Target& /*target*/) {
  const Layout samples = Layout::ChannelsLast(spec.inputs[0].shape.size());
  const auto set = [&](Types& types, const std::vector<Holds>& operands) {
    for (size_t i = 0; i < types.size(); ++i)
      types[i].layout = operands[i] == Holds::kSamples ? samples : Layout();
  };
  const Operands operands = OperandsOf(spec);
  set(spec.inputs, operands.inputs);
  set(spec.outputs, operands.outputs);
}

// Output `output` over whichever of `inputs` the spec has.
std::vector<InPlace> Over(const KernelSpec& spec, size_t output, std::initializer_list<size_t> inputs) {
  std::vector<InPlace> pairs;
  for (const size_t input : inputs) {
    if (output < spec.outputs.size() && input < spec.inputs.size()) pairs.push_back({output, input});
  }
  return pairs;
}

}  // namespace

const OpDef kBatchMoments{.name = "batch_moments",
                          .attrs = &kAttrsType<BatchNormAttrs>,
                          .precision = PrecisionClass::kAny,
                          .infer = InferMoments,
                          .signatures = BatchNormShardings,
                          .cuts = Cuts::kNone,
                          .localize = LocalizeMoments,
                          .layouts = BatchNormLayouts,
                          .streams = [](const KernelSpec&) { return Streams{{0}, {}}; }};
const OpDef kBatchNorm{.name = "batch_norm",
                       .attrs = &kAttrsType<BatchNormAttrs>,
                       .precision = PrecisionClass::kAny,
                       .infer = InferNorm,
                       .gradient = BatchNormGradient,
                       .signatures = BatchNormShardings,
                       .cuts = Cuts::kNone,
                       .localize = LocalizeNorm,
                       .layouts = BatchNormLayouts,
                       .in_place = [](const KernelSpec& spec) { return Over(spec, 0, {4, 0}); },
                       .streams = [](const KernelSpec&) { return Streams{{0, 4}, {0}}; }};
const OpDef kBatchNormGradSums{.name = "batch_norm_grad_sums",
                               .attrs = &kAttrsType<BatchNormAttrs>,
                               .infer = InferGradSums,
                               .signatures = BatchNormShardings,
                               .cuts = Cuts::kNone,
                               .localize = LocalizeGradient,
                               .layouts = BatchNormLayouts,
                               .in_place = [](const KernelSpec& spec) { return Over(spec, 3, {0, 4}); },
                               .streams =
                                   [](const KernelSpec& spec) {
                                     return spec.attrs.As<BatchNormAttrs>().relu ? Streams{{0, 1}}
                                                                                 : Streams{{0, 1, 3, 4}, {3}};
                                   }};
const OpDef kBatchNormGradInput{.name = "batch_norm_grad_input",
                                .attrs = &kAttrsType<BatchNormAttrs>,
                                .infer = LikeFirst,
                                .signatures = BatchNormShardings,
                                .cuts = Cuts::kNone,
                                .localize = LocalizeGradient,
                                .layouts = BatchNormLayouts,
                                .in_place = [](const KernelSpec& spec) { return Over(spec, 0, {0, 1}); },
                                .streams = [](const KernelSpec&) { return Streams{{0, 1}, {0}}; }};

BatchNormResult BatchNorm(Graph& graph, ValueId x, ValueId gamma, ValueId beta, double eps,
                          const Parts& groups) {
  const Shape shape = graph.shape(x);
  const Shape counts = NestedShares(shape.empty() ? 0 : shape[0], groups);
  const ValueId moments = graph.Add(kBatchMoments, {x}, BatchNormAttrs{counts, counts});
  if (moments == kNoValue) return {kNoValue, kNoValue, kNoValue};

  // A group of one value has no variance to contribute.
  const int64_t values_per_sample = ElementCount({shape.begin() + 2, shape.end()});
  int64_t variance_total = 0;
  for (const int64_t count : counts) variance_total += count * values_per_sample > 1 ? count : 0;
  if (variance_total == 0) {
    graph.Fail(
        WithCause({Cause::Kind::kLoneValue, shape[0]},
                  Invalid("BatchNorm input ", ToString(shape),
                          counts.size() > 1
                              ? absl::StrCat(", in ", counts.size(), " groups over ranks and micro-batches,")
                              : "",
                          " leaves one value for each channel, and training needs more; use a larger batch",
                          groups.size() > 1 && groups.back() > 1 ? " or synchronised batch norm" : "")));
  }
  const ValueIds outputs = graph.Add(
      kBatchNorm, {x, moments, gamma, beta},
      BatchNormAttrs{
          .rows = counts, .counts = counts, .eps = eps, .total = shape[0], .variance_total = variance_total},
      3);
  return {outputs[0], outputs[1], outputs[2]};
}

ValueId PerChannel(Graph& graph, ValueId vector, ValueId x) {
  Shape shape = graph.shape(x);
  if (shape.size() < 2) return vector;  // After an error.
  shape.erase(shape.begin());
  std::fill(shape.begin() + 1, shape.end(), 1);
  return ops::Reshape(graph, vector, shape);
}

ValueId Normalize(Graph& graph, ValueId x, ValueId gamma, ValueId beta, ValueId mean, ValueId variance,
                  double eps) {
  const ValueId scale = Map(graph, {gamma, variance},
                            [&](const Scalars& v) { return v[0] / Apply(ScalarOp::kSqrt, v[1] + eps); });
  return Map(graph, {x, PerChannel(graph, mean, x), PerChannel(graph, scale, x), PerChannel(graph, beta, x)},
             [](const Scalars& v) {
               // A 16-bit x may come with f32 statistics.
               const bool floats = IsFloat(v[0].dtype());
               const Scalar wide = floats ? Cast(v[0], v[1].dtype()) : v[0];
               return Cast((wide - v[1]) * v[2] + v[3], v[0].dtype());
             });
}

}  // namespace sluice::ops
