#include <cutlass/cutlass.h>
#include <cutlass/device_kernel.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "kernels/cuda/cutlass/grouped_gemm.h"

namespace sluice::cuda {
namespace {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr int kAlignment = 8;
constexpr int kStages = 4;
static_assert(sizeof(Problems::Size) == sizeof(cutlass::gemm::GemmCoord));

// Ampere's instructions, which all later GPUs have too.
template <typename T, typename LayoutA, typename LayoutB, typename Result = T>
struct Variant {
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Result, 16 / sizeof(Result), float, float>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      T, LayoutA, cutlass::ComplexTransform::kNone, kAlignment, T, LayoutB, cutlass::ComplexTransform::kNone,
      kAlignment, Result, RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, GemmShape<16, 8, 16>, Epilogue,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kStages,
      cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;
  static constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);

  static int Load() {
    int gpu = 0;
    int processors = 0;
    int each = 0;
    const bool loaded =
        cudaFuncSetAttribute(cutlass::Kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kSharedBytes) == cudaSuccess &&
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, cutlass::Kernel<Kernel>, Kernel::kThreadCount,
                                                      kSharedBytes) == cudaSuccess &&
        cudaGetDevice(&gpu) == cudaSuccess &&
        cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, gpu) == cudaSuccess;
    return loaded ? each * processors : 0;
  }

  static int Launch(const Problems& problems, bool adds, int blocks, cudaStream_t stream) {
    const auto of = [&](Problems::Matrix matrix) { return const_cast<void**>(problems.addresses(matrix)); };
    typename Kernel::Params params(typename Kernel::Arguments(
        reinterpret_cast<cutlass::gemm::GemmCoord*>(problems.sizes()), problems.count, blocks,
        {1.0F, adds ? 1.0F : 0.0F}, reinterpret_cast<T**>(of(Problems::kA)),
        reinterpret_cast<T**>(of(Problems::kB)), reinterpret_cast<Result**>(of(Problems::kTerm)),
        reinterpret_cast<Result**>(of(Problems::kResult)), problems.pitches(Problems::kA),
        problems.pitches(Problems::kB), problems.pitches(Problems::kTerm),
        problems.pitches(Problems::kResult)));
    void* parameters[] = {&params};
    return cudaLaunchKernel(reinterpret_cast<const void*>(cutlass::Kernel<Kernel>), blocks,
                            Kernel::kThreadCount, parameters, kSharedBytes, stream);
  }
};

template <typename T, typename Use>
int WithLayouts(const GroupedGemm& gemm, Use use) {
  if (gemm.f32_result) return use(Variant<T, ColumnMajor, RowMajor, float>());
  if (gemm.a_by_columns) return use(Variant<T, ColumnMajor, RowMajor>());
  return gemm.b_by_columns ? use(Variant<T, RowMajor, ColumnMajor>()) : use(Variant<T, RowMajor, RowMajor>());
}

template <typename Use>
int WithVariant(const GroupedGemm& gemm, Use use) {
  return gemm.bf16 ? WithLayouts<cutlass::bfloat16_t>(gemm, use) : WithLayouts<cutlass::half_t>(gemm, use);
}

}  // namespace

int GroupedGemm::Load() const {
  return WithVariant(*this, [](auto variant) { return variant.Load(); });
}

int GroupedGemm::Launch(const Problems& problems, int blocks, CUstream_st* stream) const {
  return WithVariant(*this, [&](auto variant) { return variant.Launch(problems, adds, blocks, stream); });
}

}  // namespace sluice::cuda
