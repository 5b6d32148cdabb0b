#include "kernels/cpu/kernel.h"

namespace sluice::cpu {

std::unique_ptr<CpuKernel> MakeGridSample(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeGridSampleGrad(const KernelSpec&, const Context&) { return nullptr; }

}  // namespace sluice::cpu
