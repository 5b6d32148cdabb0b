#include <glog/logging.h>

#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

bool IsPacked(const Attrs& attrs) { return attrs.As<Packing>().weight_shape.has_value(); }
bool HasEpilogue(const Attrs& attrs, size_t inputs) { return inputs > 2 || (attrs.As<Epilogue>().relu); }

// Where a product's sizes are among its operands' axes.
struct ProductAxes {
  explicit ProductAxes(const KernelSpec& spec)
      : ProductAxes(spec.inputs[0].rank() - 2, spec.attrs.As<Transposes>()) {}
  ProductAxes(int64_t leading, Transposes transposes)
      : batch(leading),
        rows_of_a(batch + (transposes.a ? 1 : 0)),
        inner_of_a(batch + (transposes.a ? 0 : 1)),
        inner_of_b(batch + (transposes.b ? 1 : 0)),
        columns_of_b(batch + (transposes.b ? 0 : 1)) {}

  int64_t batch;  // The number of leading axes.
  int64_t rows_of_a, inner_of_a, inner_of_b, columns_of_b;
};

absl::Status CheckEpilogue(const KernelSpec& spec, const Shape& result) {
  if (result.size() > 2 && (HasEpilogue(spec.attrs, spec.inputs.size()) || IsPacked(spec.attrs))) {
    return Failed("a batched MatMul cannot have an epilogue or a packed operand");
  }
  for (size_t i = 2; i < spec.inputs.size(); ++i) {
    const Shape& shape = spec.inputs[i].shape;
    if (i > 3 || shape != (i == 2 ? Shape{result[1]} : result))
      return Failed("MatMul cannot add ", ToString(shape), " to its result ", ToString(result));
  }
  return absl::OkStatus();
}

absl::StatusOr<Types> InferMatMul(const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  const MatMulAttrs& attrs = spec.attrs.As<MatMulAttrs>();
  const DType result_dtype = attrs.rounding.f32_result ? DType::kF32 : dtype;
  // Where the Target has the kernel, `f32_result` lets f32 rows meet weights that are stored in 16 bits.
  const bool mixes =
      attrs.rounding.f32_result && dtype == DType::kF32 && spec.inputs[0].rank() == 2 && !attrs.transposes.a;
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    const TensorType& input = spec.inputs[i];
    RETURN_IF_ERROR(CheckFloatType("MatMul operand", input));
    const bool may_differ = i == 1 ? mixes || IsPacked(spec.attrs) : i == 2 && input.dtype == DType::kF32;
    if (input.dtype != (i < 2 ? dtype : result_dtype) && !may_differ) {
      return Invalid("MatMul operands ", ToString(spec.inputs[0]), " and ", ToString(input),
                     " must have one type; cast one of them");
    }
  }
  const Shape& a = spec.inputs[0].shape;
  const Shape b = attrs.packing.weight_shape.value_or(spec.inputs[1].shape);
  if (a.size() < 2 || a.size() != b.size() || !std::equal(a.begin(), a.end() - 2, b.begin())) {
    return Invalid("MatMul operands ", ToString(a), " and ", ToString(b),
                   " must have 2 axes each, after any that they share");
  }
  const ProductAxes axes(spec);
  if (a[axes.inner_of_a] != b[axes.inner_of_b]) {
    return Invalid("MatMul operands ", ToString(a), " and ", ToString(b), " have inner sizes ",
                   a[axes.inner_of_a], " and ", b[axes.inner_of_b], ", which must be equal");
  }
  Shape result(a.begin(), a.end() - 2);
  result.insert(result.end(), {a[axes.rows_of_a], b[axes.columns_of_b]});
  RETURN_IF_ERROR(CheckEpilogue(spec, result));
  Types outputs(attrs.epilogue.keeps_sum ? 2 : 1, {result_dtype, result});
  if (attrs.epilogue.sums) {
    if (axes.batch > 0 || axes.inner_of_a != 0 || axes.inner_of_b != 0)
      return Failed("MatMul can sum an operand only if the inner axis is the first of both");
    outputs.push_back({result_dtype, {result[*attrs.epilogue.sums]}});
  }
  return outputs;
}

ValueIds MatMulGradient(Graph& graph, const GradientRequest& request) {
  CHECK(!HasEpilogue(request.node.attrs, request.node.inputs.size()) && !IsPacked(request.node.attrs))
      << "gradients are taken before products get epilogues and packed weights";
  const ValueId a = request.node.inputs[0];
  const ValueId b = request.node.inputs[1];
  const ValueId dy = request.output_grads[0];
  const auto [transpose_a, transpose_b] = request.node.attrs.As<Transposes>();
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

Signatures MatMulShardings(const KernelSpec& spec, const Parts& /*parts*/) {
  const ProductAxes axes(spec);
  const auto split = Placement::Split;
  Signatures signatures;
  for (int64_t axis = 0; axis < axes.batch; ++axis)
    signatures.push_back({{split(axis), split(axis)}, {split(axis)}});

  Signature rows{{split(axes.rows_of_a), kBroadcast}, {split(axes.batch)}};
  Signature columns{{kBroadcast, split(axes.columns_of_b)}, {split(axes.batch + 1)}};
  for (size_t i = 2; i < spec.inputs.size(); ++i) {
    const bool bias = i == 2;
    rows.inputs.push_back(bias ? kBroadcast : split(0));
    columns.inputs.push_back(split(bias ? 0 : 1));
  }
  signatures.push_back(rows);
  if (IsPacked(spec.attrs)) return signatures;
  signatures.push_back(columns);
  if (!HasEpilogue(spec.attrs, spec.inputs.size()))
    signatures.push_back({{split(axes.inner_of_a), split(axes.inner_of_b)}, {kPartial}});
  return signatures;
}

// A batch's matrices lie one after another, each by rows or by columns. Keeping the order that it has costs a
// transposed operand no copy, and any other a copy of whole runs.
void MatMulLayouts(KernelSpec& spec, const Target& /*target*/) {
  for (TensorType& input : spec.inputs) {
    const int64_t last = input.rank() - 1;
    const std::vector<int64_t> given = input.layout.Order(input.shape.size());
    std::vector<int64_t> order = Layout().Order(input.shape.size());
    if (last > 1 && std::ranges::find(given, last) < std::ranges::find(given, last - 1))
      std::swap(order[last], order[last - 1]);
    input.layout = Layout(order);
  }
}

double MatMulFlops(const KernelSpec& spec) {
  return 2.0 * static_cast<double>(spec.outputs[0].size()) *
         static_cast<double>(spec.inputs[0].shape[ProductAxes(spec).inner_of_a]);
}

// The leading axes of two operands, broadcast together.
std::optional<Shape> CommonBatch(const Shape& a, const Shape& b) {
  Shape batch(std::max(a.size(), b.size()) - 2, 1);
  for (const Shape* shape : {&a, &b}) {
    for (size_t back = 1; back + 2 <= shape->size(); ++back) {
      const int64_t size = (*shape)[shape->size() - 2 - back];
      int64_t& common = batch[batch.size() - back];
      if (common == 1) common = size;
      if (size != 1 && size != common) return std::nullopt;
    }
  }
  return batch;
}

}  // namespace

const OpDef kMatMul{.name = "matmul",
                    .attrs = &kAttrsType<MatMulAttrs>,
                    .precision = PrecisionClass::kLow,
                    .infer = InferMatMul,
                    .gradient = MatMulGradient,
                    .signatures = MatMulShardings,
                    .layouts = MatMulLayouts,
                    .in_place = OverResidual,
                    .streams = ProductStreams,
                    .flops = MatMulFlops};

ValueId MatMul(Graph& graph, ValueId a, ValueId b, bool transpose_a, bool transpose_b) {
  return graph.Add(kMatMul, {a, b}, MatMulAttrs{{transpose_a, transpose_b}});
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

ValueId BroadcastMatMul(Graph& graph, ValueId a, ValueId b) {
  const Shape left = graph.shape(a);
  const Shape right = graph.shape(b);
  const auto refuse = [&](const auto&... why) {
    graph.Fail(Invalid("MatMul operands ", ToString(left), " and ", ToString(right), why...));
    return kNoValue;
  };
  if (left.empty() || right.empty()) return refuse(" must have at least 1 axis each");
  const Shape matrices_a = left.size() == 1 ? Shape{1, left[0]} : left;
  const Shape matrices_b = right.size() == 1 ? Shape{right[0], 1} : right;
  const int64_t rows = matrices_a.end()[-2];
  const int64_t inner = matrices_b.end()[-2];
  const int64_t columns = matrices_b.back();
  if (left.back() != inner)
    return refuse(" have inner sizes ", left.back(), " and ", inner, ", which must be equal");
  const std::optional<Shape> batch = CommonBatch(matrices_a, matrices_b);
  if (!batch) return refuse(" have axes before their last two that do not broadcast together");

  const auto over_batch = [&](ValueId x, int64_t height, int64_t width) {
    Shape shape = *batch;
    shape.insert(shape.end(), {height, width});
    return graph.shape(x) == shape ? x : BroadcastTo(graph, x, shape);
  };
  const bool one_b = std::all_of(matrices_b.begin(), matrices_b.end() - 2, [](int64_t n) { return n == 1; });
  // In statements of their own, so that the order of the nodes does not depend on the compiler.
  if (!one_b) a = over_batch(a, rows, inner);
  b = one_b ? Reshape(graph, b, {inner, columns}) : over_batch(b, inner, columns);
  const ValueId product = one_b ? MatMulRows(graph, a, b, false) : MatMul(graph, a, b);
  Shape result = *batch;
  if (left.size() > 1) result.push_back(rows);
  if (right.size() > 1) result.push_back(columns);
  return Reshape(graph, product, result);
}

}  // namespace sluice::ops
