#include "kernels/cpu/vector/cross_entropy_loops.h"
#include "kernels/cpu/vector/simd.h"
namespace sluice::cpu::SLUICE_ISA {
const CrossEntropyLoops kCrossEntropyLoops{};
}
