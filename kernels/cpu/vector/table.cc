#include "kernels/cpu/vector/simd.h"

#define SLUICE_QUOTE(name) #name
#define SLUICE_NAME_OF(isa) SLUICE_QUOTE(isa)

namespace sluice::cpu {

SLUICE_DECLARE_VECTOR_CODE(SLUICE_ISA);

constinit const VectorCode SLUICE_ISA::kVectorCode{SLUICE_NAME_OF(SLUICE_ISA),
                                                   kLanes,
                                                   &kElementLoops,
                                                   &kBatchNormLoops,
                                                   &kPoolLoops,
                                                   &kGemmLoops,
                                                   &kWinogradLoops,
                                                   &kSamplingLoops,
                                                   &kAttentionLoops,
                                                   &kNormLoops,
                                                   &kCrossEntropyLoops,
                                                   FillRandom};

}  // namespace sluice::cpu
