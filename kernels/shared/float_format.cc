#include "kernels/shared/float_format.h"

#include "core/tensor.h"

namespace sluice {

FloatFormat FormatOf(DType dtype) {
  if (dtype == DType::kF16) return FloatFormat::kF16;
  return dtype == DType::kBF16 ? FloatFormat::kBF16 : FloatFormat::kF32;
}

}  // namespace sluice
