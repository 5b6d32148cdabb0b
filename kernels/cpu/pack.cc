#include "kernels/cpu/kernel.h"

namespace sluice::cpu {

std::unique_ptr<CpuKernel> MakePack(const KernelSpec&, const Context&) { return nullptr; }

}  // namespace sluice::cpu
