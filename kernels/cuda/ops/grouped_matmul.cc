// Grouped matrix products. The list of members travels in each launch's arguments, so nothing is copied to
// the GPU beforehand, and a long list takes several launches.
#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/grouped_products.h"

namespace sluice::cuda {
namespace {

template <typename T>
Launcher LauncherOf(const Products& products) {
  return [all = products.series](CudaStream& stream, const KernelArgs& args) {
    GroupedProducts<T> group{.a_by_columns = all[0].a.by_columns, .b_by_columns = all[0].b.by_columns};
    int64_t blocks = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].result().size() == 0) continue;
      if (group.count == kMembersPerLaunch) {
        RETURN_IF_ERROR(Launch(group, std::exchange(blocks, 0), stream));
        group.count = 0;
      }
      const auto& [a, b, count] = all[i];
      group.members[group.count++] = {.a = Operand<T>(args.inputs, i),
                                      .b = Operand<T>(args.inputs, all.size() + i),
                                      .bias = Operand<T>(args.inputs, 2 * all.size() + i),
                                      .result = Operand<T>(args.outputs, i),
                                      .rows = a.rows,
                                      .columns = b.columns,
                                      .depth = a.columns,
                                      .first_block = blocks};
      blocks += CeilDiv(a.rows, kProductTile) * CeilDiv(b.columns, kProductTile);
    }
    return Launch(group, blocks, stream);
  };
}

absl::StatusOr<Launcher> PrepareGroupedMatMul(const Preparation& preparation) {
  const Products products = ProductsOf(preparation.spec);
  if (products.dtype == DType::kF16) return LauncherOf<Half>(products);
  if (products.dtype == DType::kBF16) return LauncherOf<BFloat>(products);
  return LauncherOf<float>(products);
}

const KernelEntry kGroupedMatMulEntry(ops::kGroupedMatMul, PrepareGroupedMatMul);

}  // namespace
}  // namespace sluice::cuda
