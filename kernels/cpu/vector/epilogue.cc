#include "kernels/cpu/vector/epilogue.h"

namespace sluice::cpu::SLUICE_ISA {

void Finish(const float* sums, const Epilogue& epilogue, int64_t channels, float* y) {
  for (int64_t at = 0; at < channels; at += kLanes)
    StoreFinished(LoadFirst(sums + at, channels - at), epilogue, at, channels - at, y);
}

}  // namespace sluice::cpu::SLUICE_ISA
