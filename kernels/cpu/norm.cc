// Not built.
#include "kernels/cpu/kernel.h"
namespace sluice::cpu {
std::unique_ptr<CpuKernel> MakeRowNorm(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeRowNormGrad(const KernelSpec&, const Context&) { return nullptr; }
}  // namespace sluice::cpu
