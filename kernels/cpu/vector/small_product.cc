#include "kernels/cpu/vector/simd.h"
#include "kernels/cpu/vector/small_product_loops.h"

namespace sluice::cpu::SLUICE_ISA {

const SmallProductLoops kSmallProductLoops{};

}  // namespace sluice::cpu::SLUICE_ISA
