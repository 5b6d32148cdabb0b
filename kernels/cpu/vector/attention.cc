#include "kernels/cpu/vector/attention_loops.h"
#include "kernels/cpu/vector/simd.h"
namespace sluice::cpu::SLUICE_ISA {
const AttentionLoops kAttentionLoops{};
}
