#include "kernels/cuda/product_sizes.h"

#include <algorithm>
#include <climits>

#include "core/backend/target.h"
#include "core/ops/ops.h"
#include "kernels/cuda/cutlass/problems.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/routing.h"

namespace sluice::cuda {

std::string_view ObjectionToCutlass(const KernelSpec& spec) {
  if (spec.inputs[0].dtype == DType::kF32) return "grouped products need 16 bits";
  if (spec.op == &ops::kRoutedMatMul && spec.outputs[0].dtype == DType::kF32)
    return "a routed product needs a 16-bit result";
  const auto& transposes = spec.attrs.As<ops::Transposes>();
  if (transposes.a && transposes.b) return "both operands of a grouped product are transposed";
  const auto suits = [](const TensorType& type) {
    return !IsFloat(type.dtype) || (type.shape.back() % kWideHalves == 0 && type.size() > 0 &&
                                    type.size() / type.shape.back() <= INT_MAX);
  };
  const bool aligned = std::ranges::all_of(spec.inputs, suits) && std::ranges::all_of(spec.outputs, suits);
  return aligned ? "" : "a grouped product has an empty matrix, or rows that are no multiple of 8 long";
}

RoutedSizes::RoutedSizes(const KernelSpec& spec) {
  const Routes routes = RoutesOf(spec);
  const auto next = [&](int64_t bytes) { return std::exchange(end, end + RoundUp(bytes, kBufferAlignment)); };
  next((routes.matrices + 1 + routes.rows) * SizeOf(DType::kI64));
  if (!ObjectionToCutlass(spec).empty()) return;
  const int64_t first_row = spec.inputs[0].shape.back() * SizeOf(spec.inputs[0].dtype);
  const int64_t other_row = spec.outputs[0].shape.back() * SizeOf(spec.inputs[0].dtype);
  problems = next(routes.matrices * Problems::kBytesOfEach);
  zeros = next(std::max(first_row, other_row));
  firsts = next(routes.rows * first_row);
  others = next(routes.rows * other_row);
}

}  // namespace sluice::cuda
