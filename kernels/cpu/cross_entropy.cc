// Not built.
#include "kernels/cpu/kernel.h"
namespace sluice::cpu {
std::unique_ptr<CpuKernel> MakeClassSums(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeClassSumsGrad(const KernelSpec&, const Context&) { return nullptr; }
}  // namespace sluice::cpu
