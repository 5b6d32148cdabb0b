#include "core/base/hash.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferIota(const KernelSpec& spec) {
  const auto& [shape, axis, start] = spec.attrs.As<IotaAttrs>();
  if (axis < 0 || axis >= std::ssize(shape)) return Invalid(ToString(shape), " has no axis ", axis);
  return Types{{DType::kI64, shape}};
}

Signatures SplitAnyAxis(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures;
  for (int64_t dim = 0; dim < spec.outputs[0].rank(); ++dim)
    signatures.push_back({{spec.inputs.size(), kBroadcast}, {Placement::Split(dim)}});
  return signatures;
}

void LocalizeIota(Attrs& attrs, const std::vector<Box>& /*inputs*/, const std::vector<Box>& outputs) {
  IotaAttrs& own = attrs.As<IotaAttrs>();
  own.start += outputs[0].starts[own.axis];
}

void LocalizeRandom(Attrs& attrs, const std::vector<Box>& /*inputs*/, const std::vector<Box>& outputs) {
  Shape& starts = attrs.As<RandomAttrs>().starts;
  for (size_t dim = 0; dim < starts.size(); ++dim) starts[dim] += outputs[0].starts[dim];
}

}  // namespace

const OpDef kIota{.name = "iota",
                  .attrs = &kAttrsType<IotaAttrs>,
                  .infer = InferIota,
                  .signatures = SplitAnyAxis,
                  .cuts = Cuts::kContiguous,
                  .localize = LocalizeIota};
const OpDef kRandom{.name = "random",
                    .attrs = &kAttrsType<RandomAttrs>,
                    .infer = InferFromShapeAttr,
                    .signatures = SplitAnyAxis,
                    .cuts = Cuts::kContiguous,
                    .localize = LocalizeRandom};

ValueId Iota(Graph& graph, const Shape& shape, int64_t axis) {
  return graph.Add(kIota, {}, IotaAttrs{shape, axis});
}

ValueId Random(Graph& graph, const Shape& shape, uint64_t key, bool normal, ValueId step) {
  return graph.Add(kRandom, step == kNoValue ? ValueIds() : ValueIds{step},
                   RandomAttrs{shape, shape, Shape(shape.size(), 0), key, normal});
}

ValueId Initialize(Graph& graph, const TensorType& type, const Initializer& initializer, uint64_t seed,
                   std::string_view name) {
  if (initializer.kind == Initializer::Kind::kConstant)
    return Fill(graph, type.shape, type.dtype, initializer.offset);
  const uint64_t key = StableHash(absl::StrCat(seed, "/", name));
  const ValueId noise = Random(graph, type.shape, key, initializer.kind == Initializer::Kind::kNormal);
  return Map(graph, {noise}, [&](const Scalars& x) {
    const Scalar spread = x[0] * initializer.scale;
    if (IsFloat(type.dtype)) return Cast(spread + initializer.offset, type.dtype);
    // Rounding the sum could reach the end of the range; the product alone stays below it.
    return Cast(Apply(ScalarOp::kFloor, spread) + initializer.offset, type.dtype);
  });
}

}  // namespace sluice::ops
