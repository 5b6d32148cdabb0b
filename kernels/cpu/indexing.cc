#include "kernels/cpu/kernel.h"

namespace sluice::cpu {

std::unique_ptr<CpuKernel> MakeConcat(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeGather(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeScatter(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeCumSum(const KernelSpec&, const Context&) { return nullptr; }

}  // namespace sluice::cpu
