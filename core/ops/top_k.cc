#include <bit>
#include <cmath>

#include "core/ops/composed.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

absl::StatusOr<Types> InferTopK(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const int64_t count = spec.attrs.As<TopKAttrs>().count;
  if (x.dtype != DType::kF32 && x.dtype != DType::kI64)
    return Invalid("top_k input is ", ToString(x), ", but must be f32 or i64");
  if (x.rank() == 0 || count < 0 || count > x.shape.back())
    return Invalid("the rows of ", ToString(x.shape), " do not have ", count, " greatest elements");
  Shape shape = x.shape;
  shape.back() = count;
  return Types{{DType::kI64, shape}};
}

Signatures TopKShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures;
  for (int64_t dim = 0; dim + 1 < spec.inputs[0].rank(); ++dim)
    signatures.push_back({{Placement::Split(dim)}, {Placement::Split(dim)}});
  return signatures;
}

Scalar RanksBefore(Scalar a, Scalar place_of_a, Scalar b, Scalar place_of_b) {
  const Scalar earlier = place_of_a < place_of_b;
  const Scalar of_numbers = Select(a == b, earlier, b < a);
  if (!IsFloat(a.dtype())) return of_numbers;
  return Select(a == a, of_numbers, Select(b == b, b == b, earlier));
}

// A bitonic network. The padding is lowest and comes last, so it loses every tie.
ValueIds SortByNetwork(Graph& graph, const Node& node) {
  const TensorType x = graph.type(node.inputs[0]);
  const int64_t axis = x.rank() - 1;
  Shape shape = x.shape;
  const int64_t size = shape[axis] = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(shape[axis])));
  const ValueId positions = Iota(graph, {size}, 0);
  const ValueId lowest = Fill(graph, {}, x.dtype, IsFloat(x.dtype) ? -HUGE_VAL : -0x1p63);
  ValueIds sorted{PadWith(graph, node.inputs[0], Shape(shape.size(), 0), shape, lowest),
                  BroadcastTo(graph, positions, shape)};
  const auto lacks = [](Scalar position, int64_t bit) {
    return Apply(ScalarOp::kRem, position / static_cast<double>(bit), position.Like(2)) == 0;
  };
  for (int64_t run = 2; run <= size; run *= 2) {
    for (int64_t gap = run / 2; gap > 0; gap /= 2) {
      const ValueId partners = Map(graph, {positions}, [&](const Scalars& n) {
        return Select(lacks(n[0], gap), n[0] + static_cast<double>(gap), n[0] - static_cast<double>(gap));
      });
      const ValueId leads =
          Map(graph, {positions}, [&](const Scalars& n) { return lacks(n[0], gap) == lacks(n[0], run); });
      const ValueIds operands{sorted[0], sorted[1], Gather(graph, sorted[0], partners, axis),
                              Gather(graph, sorted[1], partners, axis), leads};
      sorted = MapMany(graph, operands, [](ExprBuilder&, const Scalars& v) {
        const Scalar stays = RanksBefore(v[0], v[1], v[2], v[3]) == v[4];
        return Scalars{Select(stays, v[0], v[2]), Select(stays, v[1], v[3])};
      });
    }
  }
  return {Part(graph, sorted[1], axis, 0, node.attrs.As<TopKAttrs>().count)};
}

}  // namespace

const OpDef kTopK{.name = "top_k",
                  .attrs = &kAttrsType<TopKAttrs>,
                  .infer = InferTopK,
                  .signatures = TopKShardings,
                  .decomposition = SortByNetwork};

}  // namespace sluice::ops
