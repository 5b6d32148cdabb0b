#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// The axes of each operand that are summed over.
int64_t InnerOfA(const Attrs& attrs) { return attrs.Int("transpose_a") != 0 ? 0 : 1; }
int64_t InnerOfB(const Attrs& attrs) { return attrs.Int("transpose_b") != 0 ? 1 : 0; }

absl::StatusOr<Types> Infer(const KernelSpec& spec) {
  for (const TensorType& input : spec.inputs) RETURN_IF_ERROR(CheckFloats("MatMul operand", input, 2));
  const Shape& a = spec.inputs[0].shape;
  const Shape& b = spec.inputs[1].shape;
  const int64_t inner_a = InnerOfA(spec.attrs);
  const int64_t inner_b = InnerOfB(spec.attrs);
  if (a[inner_a] != b[inner_b]) {
    return Invalid("MatMul operands ", ToString(a), " and ", ToString(b), " have inner sizes ", a[inner_a],
                   " and ", b[inner_b], ", which must be equal");
  }
  return Types{{DType::kF32, {a[1 - inner_a], b[1 - inner_b]}}};
}

ValueIds Gradient(Graph& graph, const GradientRequest& request) {
  const ValueId a = request.node.inputs[0];
  const ValueId b = request.node.inputs[1];
  const ValueId dy = request.output_grads[0];
  const bool transpose_a = request.node.attrs.Int("transpose_a") != 0;
  const bool transpose_b = request.node.attrs.Int("transpose_b") != 0;
  ValueIds grads(2, kNoValue);
  if (request.wanted[0]) {
    grads[0] =
        transpose_a ? MatMul(graph, b, dy, transpose_b, true) : MatMul(graph, dy, b, false, !transpose_b);
  }
  if (request.wanted[1]) {
    grads[1] =
        transpose_b ? MatMul(graph, dy, a, true, transpose_a) : MatMul(graph, a, dy, !transpose_a, false);
  }
  return grads;
}

Signatures Shardings(const KernelSpec& spec, int /*parts*/) {
  const int64_t inner_a = InnerOfA(spec.attrs);
  const int64_t inner_b = InnerOfB(spec.attrs);
  return {{{Placement::Split(1 - inner_a), kBroadcast}, {Placement::Split(0)}},
          {{kBroadcast, Placement::Split(1 - inner_b)}, {Placement::Split(1)}},
          {{Placement::Split(inner_a), Placement::Split(inner_b)}, {kPartial}}};
}

double Flops(const KernelSpec& spec) {
  return 2.0 * static_cast<double>(spec.outputs[0].size()) *
         static_cast<double>(spec.inputs[0].shape[InnerOfA(spec.attrs)]);
}

}  // namespace

const OpDef kMatMul{
    .name = "matmul", .infer = Infer, .gradient = Gradient, .signatures = Shardings, .flops = Flops};

ValueId MatMul(Graph& graph, ValueId a, ValueId b, bool transpose_a, bool transpose_b) {
  return graph.Add(kMatMul, {a, b},
                   {{"transpose_a", int64_t{transpose_a}}, {"transpose_b", int64_t{transpose_b}}});
}

ValueId MatMulRows(Graph& graph, ValueId a, ValueId b, bool transpose_b) {
  Shape shape = graph.shape(a);
  if (shape.empty()) return MatMul(graph, a, b);  // Which refuses a scalar.
  const Shape matrix{ElementCount({shape.begin(), shape.end() - 1}), shape.back()};
  const ValueId product = MatMul(graph, Reshape(graph, a, matrix), b, false, transpose_b);
  if (product == kNoValue) return product;
  shape.back() = graph.shape(product)[1];
  return Reshape(graph, product, shape);
}

}  // namespace sluice::ops
