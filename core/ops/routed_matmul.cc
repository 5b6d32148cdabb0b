#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

int64_t ColumnAxisOf(const KernelSpec& spec) { return spec.attrs.As<Transposes>().b ? 1 : 2; }

DType RoutedResultType(const KernelSpec& spec) {
  return spec.attrs.As<Rounding>().f32_result ? DType::kF32 : spec.inputs[0].dtype;
}

absl::StatusOr<Types> InferRoutedMatMul(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const TensorType& w = spec.inputs[1];
  const TensorType& choices = spec.inputs[2];
  RETURN_IF_ERROR(CheckFloatType("the experts' input", x));
  Shape shape = choices.shape;
  const bool has_groups = !shape.empty() && shape[0] > 0 && w.rank() == 3 && w.shape[0] % shape[0] == 0;
  if (has_groups) shape.push_back(w.shape[3 - ColumnAxisOf(spec)]);
  const bool mixes = x.dtype == DType::kF32 && spec.attrs.As<Rounding>().f32_result;
  if (!has_groups || shape != x.shape || choices.dtype != DType::kI64 || (w.dtype != x.dtype && !mixes))
    return Invalid("the rows ", ToString(x), " cannot choose by ", ToString(choices), " among ", ToString(w));
  shape.back() = w.shape[ColumnAxisOf(spec)];
  return Types{{RoutedResultType(spec), shape}};
}

ValueIds RoutedMatMulGradient(Graph& graph, const GradientRequest& request) {
  const ValueIds& inputs = request.node.inputs;
  const ValueId dy = request.output_grads[0];
  const bool transposed = request.node.attrs.As<Transposes>().b;
  const int64_t groups = request.node.attrs.As<RoutedMatMulAttrs>().groups;
  ValueIds grads(3, kNoValue);
  if (request.wanted[0])
    grads[0] = graph.Add(kRoutedMatMul, {dy, inputs[1], inputs[2]},
                         RoutedMatMulAttrs{.transposes = {.b = !transposed}, .groups = groups});
  if (request.wanted[1]) {
    grads[1] =
        graph.Add(kRoutedOuterProducts, {transposed ? dy : inputs[0], transposed ? inputs[0] : dy, inputs[2]},
                  RoutedMatMulAttrs{.groups = groups, .shape = graph.shape(inputs[1])});
  }
  return grads;
}

// The groups are split only into one for each rank.
Signatures RoutedShardings(const KernelSpec& spec, const Parts& parts) {
  const auto split = Placement::Split;
  const bool outer = spec.op == &kRoutedOuterProducts;
  const int64_t last = spec.inputs[0].rank() - 1;
  Signatures signatures;
  if (spec.inputs[0].shape[0] == parts.back()) signatures.push_back({{3, split(0)}, {split(0)}});
  for (int64_t dim = 1; dim < last; ++dim) {
    const Placement rows = split(dim);
    signatures.push_back({{rows, outer ? rows : kBroadcast, rows}, {outer ? kPartial : rows}});
  }
  const int64_t columns = ColumnAxisOf(spec);
  signatures.push_back({{kBroadcast, split(outer ? last : columns), kBroadcast}, {split(outer ? 2 : last)}});
  signatures.push_back(
      {{split(last), outer ? kBroadcast : split(3 - columns), kBroadcast}, {outer ? split(1) : kPartial}});
  return signatures;
}

// As if each row chose a matrix in one of the groups.
double RoutedFlops(const KernelSpec& spec) {
  const TensorType& w = spec.op == &kRoutedMatMul ? spec.inputs[1] : spec.outputs[0];
  return 2.0 * static_cast<double>(spec.inputs[2].size()) * static_cast<double>(w.shape[1] * w.shape[2]) /
         static_cast<double>(spec.attrs.As<RoutedMatMulAttrs>().groups);
}

}  // namespace

const OpDef kRoutedMatMul{.name = "routed_matmul",
                          .attrs = &kAttrsType<RoutedMatMulAttrs>,
                          .precision = PrecisionClass::kLow,
                          .infer = InferRoutedMatMul,
                          .gradient = RoutedMatMulGradient,
                          .signatures = RoutedShardings,
                          .flops = RoutedFlops};
const OpDef kRoutedOuterProducts{.name = "routed_outer_products",
                                 .attrs = &kAttrsType<RoutedMatMulAttrs>,
                                 .precision = PrecisionClass::kLow,
                                 .infer = [](const KernelSpec& spec) -> absl::StatusOr<Types> {
                                   return Types{{RoutedResultType(spec), *spec.attrs.shape()}};
                                 },
                                 .signatures = RoutedShardings,
                                 .flops = RoutedFlops};

}  // namespace sluice::ops
