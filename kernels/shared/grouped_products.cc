#include "kernels/shared/grouped_products.h"
#include "core/ops/ops.h"

namespace sluice {
namespace {

DenseMatrix MatrixOf(const TensorType& type, bool transposed) {
  const int64_t rows = type.shape.end()[-2];
  const int64_t columns = type.shape.back();
  const bool by_columns = !type.layout.row_major();  // The only other layout that these ops accept.
  return transposed ? DenseMatrix{columns, rows, !by_columns} : DenseMatrix{rows, columns, by_columns};
}

}  // namespace

Products ProductsOf(const KernelSpec& spec) {
  const auto [transpose_a, transpose_b] = spec.attrs.As<ops::Transposes>();
  const size_t members = spec.outputs.size();
  Products products{.dtype = spec.outputs[0].dtype};
  for (size_t i = 0; i < members; ++i) {
    const Shape& result = spec.outputs[i].shape;
    products.series.push_back({MatrixOf(spec.inputs[i], transpose_a),
                               MatrixOf(spec.inputs[members + i], transpose_b),
                               ElementCount({result.begin(), result.end() - 2})});
  }
  return products;
}

}  // namespace sluice
