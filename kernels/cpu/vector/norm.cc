#include "kernels/cpu/vector/norm_loops.h"
#include "kernels/cpu/vector/simd.h"
namespace sluice::cpu::SLUICE_ISA {
const NormLoops kNormLoops{};
}
