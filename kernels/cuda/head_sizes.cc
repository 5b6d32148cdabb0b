#include "kernels/cuda/head_sizes.h"

#include <algorithm>

#include "core/backend/target.h"
#include "core/ops/head.h"

namespace sluice::cuda {
namespace {

// Each piece reads and writes the weight's gradient. With so many rows, that takes under half the time of the
// product that it runs beside.
constexpr int64_t kLeastPieceRows = 2048;
// A narrow model needs more, for the product that gives x's gradient to have a tile for each multiprocessor.
constexpr int64_t kPieceBytes = int64_t{576} << 20;
// Whole tiles, which also keep each piece of each operand aligned as a buffer is.
constexpr int64_t kPieceUnit = 128;

}  // namespace

HeadSizes::HeadSizes(const KernelSpec& spec) {
  const ops::HeadAttrs& attrs = spec.attrs.As<ops::HeadAttrs>();
  const TensorType& x = spec.inputs[0];
  const TensorType& w = spec.inputs[1];
  const int64_t rows = std::max<int64_t>(x.shape[0], 1);
  const int64_t row_bytes = w.size() / x.shape[1] * SizeOf(x.dtype);
  const int64_t most = attrs.piece_rows.value_or(std::max(kPieceBytes / row_bytes, kLeastPieceRows));
  piece_rows = std::min(RoundUp(CeilDiv(rows, CeilDiv(rows, most)), kPieceUnit), rows);
  const auto room = [](int64_t bytes) { return RoundUp(bytes, kBufferAlignment); };
  ones = room(piece_rows * row_bytes);
  sum_gradients = ones + room(piece_rows * SizeOf(x.dtype));
  sum_bytes = room(spec.outputs[0].bytes());
  wide_weight = sum_gradients + int64_t{ops::kHeadSumGradients} * sum_bytes;
  end = wide_weight + (w.dtype == x.dtype ? 0 : room(w.size() * SizeOf(x.dtype)));
}

}  // namespace sluice::cuda
