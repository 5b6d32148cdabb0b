// Products whose rows choose their matrices. The rows are sorted on the GPU, and the host never learns their
// counts.
#include "kernels/cuda/ops/cutlass_launch.h"
#include "kernels/cuda/product_sizes.h"
#include "kernels/cuda/runtime/ops.h"

namespace sluice::cuda {
namespace {

// Lists the rows, and then calls multiply(product, stream, args).
template <typename T, typename Multiply>
Launcher AfterSorting(const KernelSpec& spec, const Multiply& multiply) {
  SortChoices sort{RoutesOf(spec)};
  RoutedProducts<T> product{.outer = spec.op == &ops::kRoutedOuterProducts,
                            .transposed = spec.attrs.As<ops::Transposes>().b,
                            .f32_result = spec.outputs[0].dtype == DType::kF32,
                            .matrices = sort.routes.matrices,
                            .width = spec.inputs[0].shape.back(),
                            .columns = spec.outputs[0].shape.back()};
  const int64_t lists = product.matrices + 1;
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
    return multiply(product, stream, args);
  };
}

template <typename T>
Launcher RoutedLauncher(const KernelSpec& spec) {
  return AfterSorting<T>(spec, [rows = RoutesOf(spec).rows](const RoutedProducts<T>& product,
                                                            CudaStream& stream, const KernelArgs&) {
    const int64_t tiles_down = product.outer ? product.matrices * CeilDiv(product.width, kProductTile)
                                             : rows / kProductTile + product.matrices + 1;
    return Launch(product, tiles_down * CeilDiv(product.columns, kProductTile), stream);
  });
}

// CUTLASS wants each matrix's rows together.
absl::StatusOr<Launcher> RoutedOnTensorCores(const KernelSpec& spec) {
  const bool outer = spec.op == &ops::kRoutedOuterProducts;
  const DType dtype = spec.inputs[0].dtype;
  ASSIGN_OR_RETURN(const ProblemsLauncher multiply,
                   PrepareCutlass({dtype == DType::kBF16, outer, spec.attrs.As<ops::Transposes>().b,
                                   spec.outputs[0].dtype != dtype}));
  return AfterSorting<uint16_t>(spec, [=, sizes = RoutedSizes(spec), rows = RoutesOf(spec).rows](
                                          const RoutedProducts<uint16_t>& product, CudaStream& stream,
                                          const KernelArgs& args) {
    const auto at = [&](int64_t offset) {
      return AddressOf<uint16_t>({Place::Kind::kWorkspace, 0, offset}, args);
    };
    const auto copy = [&](const void* from, void* to, int64_t length, bool back) {
      return Launch(SortRows{back, rows, length / kWideHalves, product.counts + product.matrices,
                             product.order, from, to},
                    rows, stream);
    };
    ListRoutes list{product, at(sizes.zeros), {at(sizes.problems), static_cast<int>(product.matrices)}};
    list.product.a = at(sizes.firsts);
    RETURN_IF_ERROR(copy(product.a, at(sizes.firsts), product.width, /*back=*/false));
    if (outer) {
      list.product.b = at(sizes.others);
      RETURN_IF_ERROR(copy(product.b, at(sizes.others), product.columns, /*back=*/false));
      RETURN_IF_ERROR(stream.Zero(at(sizes.zeros), sizes.firsts - sizes.zeros));
    } else {
      list.product.result = at(sizes.others);
    }
    RETURN_IF_ERROR(Launch(list, BlocksFor(product.matrices), stream));
    RETURN_IF_ERROR(multiply(list.problems, stream));
    return outer ? absl::OkStatus() : copy(at(sizes.others), product.result, product.columns, /*back=*/true);
  });
}

absl::StatusOr<Launcher> PrepareRouted(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  if (ObjectionToCutlass(spec).empty()) return RoutedOnTensorCores(spec);
  return WithElement(FormatOf(spec.inputs[0].dtype), [&]<typename T>(T) { return RoutedLauncher<T>(spec); });
}

const KernelEntry kRoutedMatMulEntry(ops::kRoutedMatMul, PrepareRouted);
const KernelEntry kRoutedOuterProductsEntry(ops::kRoutedOuterProducts, PrepareRouted);

}  // namespace
}  // namespace sluice::cuda
