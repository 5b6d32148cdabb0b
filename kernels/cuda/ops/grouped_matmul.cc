// Grouped matrix products. The list of members travels in each launch's arguments, so nothing is copied to
// the GPU beforehand, and a long list takes several launches.
#include "kernels/cuda/ops/cutlass_launch.h"
#include "kernels/cuda/product_sizes.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/grouped_products.h"

namespace sluice::cuda {
namespace {

// Calls launch(group, its tiles, stream, args) for each part of the list.
template <typename T, typename LaunchGroup>
Launcher InGroups(const Products& products, const LaunchGroup& launch) {
  return [all = products.series, launch](CudaStream& stream, const KernelArgs& args) {
    GroupedProducts<T> group{.a_by_columns = all[0].a.by_columns, .b_by_columns = all[0].b.by_columns};
    int64_t blocks = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].result().size() == 0) continue;
      if (group.count == kMembersPerLaunch) {
        RETURN_IF_ERROR(launch(group, std::exchange(blocks, 0), stream, args));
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
    return launch(group, blocks, stream, args);
  };
}

template <typename T>
Launcher LauncherOf(const Products& products) {
  return InGroups<T>(products, [](const GroupedProducts<T>& group, int64_t blocks, CudaStream& stream,
                                  const KernelArgs&) { return Launch(group, blocks, stream); });
}

absl::StatusOr<Launcher> OnTensorCores(const Products& products, const ops::GroupedMatMulAttrs& attrs) {
  ASSIGN_OR_RETURN(const ProblemsLauncher multiply, PrepareCutlass({.bf16 = products.dtype == DType::kBF16,
                                                                    .a_by_columns = attrs.transposes.a,
                                                                    .b_by_columns = attrs.transposes.b,
                                                                    .adds = attrs.bias}));
  return InGroups<uint16_t>(products, [multiply](const GroupedProducts<uint16_t>& group, int64_t,
                                                 CudaStream& stream, const KernelArgs& args) {
    const Problems problems{args.workspace, group.count};
    RETURN_IF_ERROR(Launch(ListMembers{group, problems}, BlocksFor(group.count), stream));
    return multiply(problems, stream);
  });
}

absl::StatusOr<Launcher> PrepareGroupedMatMul(const Preparation& preparation) {
  const Products products = ProductsOf(preparation.spec);
  if (ObjectionToCutlass(preparation.spec).empty())
    return OnTensorCores(products, preparation.spec.attrs.As<ops::GroupedMatMulAttrs>());
  return WithElement(FormatOf(products.dtype), [&]<typename T>(T) { return LauncherOf<T>(products); });
}

const KernelEntry kGroupedMatMulEntry(ops::kGroupedMatMul, PrepareGroupedMatMul);

}  // namespace
}  // namespace sluice::cuda
