// Not built.
#include "kernels/cpu/kernel.h"
namespace sluice::cpu {
std::unique_ptr<CpuKernel> MakeAttention(const KernelSpec&, const Context&) { return nullptr; }
std::unique_ptr<CpuKernel> MakeAttentionGrad(const KernelSpec&, const Context&) { return nullptr; }
}  // namespace sluice::cpu
