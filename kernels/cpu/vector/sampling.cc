#include "kernels/cpu/vector/sampling_loops.h"
#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

const SamplingLoops kSamplingLoops{};

}  // namespace sluice::cpu::SLUICE_ISA
