// Products whose rows choose their matrices. The rows are sorted on the GPU, and the host never learns their
// counts.
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

template <typename T>
Launcher RoutedLauncher(const KernelSpec& spec) {
  SortChoices sort{RoutesOf(spec)};
  RoutedProducts<T> product{.outer = spec.op == &ops::kRoutedOuterProducts,
                            .transposed = spec.attrs.As<ops::Transposes>().b,
                            .f32_result = spec.outputs[0].dtype == DType::kF32,
                            .matrices = sort.routes.matrices,
                            .width = spec.inputs[0].shape.back(),
                            .columns = spec.outputs[0].shape.back()};
  const int64_t lists = product.matrices + 1;
  const int64_t tiles_down = product.outer ? product.matrices * CeilDiv(product.width, kProductTile)
                                           : sort.routes.rows / kProductTile + lists;
  return [=](CudaStream& stream, const KernelArgs& args) mutable {
    sort.choices = Operand<int64_t>(args.inputs, 2);
    product.counts = sort.counts = static_cast<int64_t*>(args.workspace);
    sort.order = nullptr;
    RETURN_IF_ERROR(Launch(sort, lists, stream));
    product.order = sort.order = sort.counts + lists;
    RETURN_IF_ERROR(Launch(sort, lists, stream));
    product.a = Operand<T>(args.inputs, 0);
    product.b = Operand<T>(args.inputs, 1);
    product.result = args.outputs[0];
    return Launch(product, tiles_down * CeilDiv(product.columns, kProductTile), stream);
  };
}

absl::StatusOr<Launcher> PrepareRouted(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  if (spec.inputs[0].dtype == DType::kF16) return RoutedLauncher<Half>(spec);
  if (spec.inputs[0].dtype == DType::kBF16) return RoutedLauncher<BFloat>(spec);
  return RoutedLauncher<float>(spec);
}

const KernelEntry kRoutedMatMulEntry(ops::kRoutedMatMul, PrepareRouted);
const KernelEntry kRoutedOuterProductsEntry(ops::kRoutedOuterProducts, PrepareRouted);

}  // namespace
}  // namespace sluice::cuda
