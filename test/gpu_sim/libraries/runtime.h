#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "test/gpu_sim/machine.h"

namespace sluice::gpu_sim {

inline Timeline* TimelineOf(cudaStream_t stream) { return reinterpret_cast<Timeline*>(stream); }

// For Work::compute: nothing, in a simulation without arithmetic.
inline std::function<void()> IfArithmetic(const Machine& machine, std::function<void()> compute) {
  return machine.options().arithmetic ? std::move(compute) : nullptr;
}

}  // namespace sluice::gpu_sim
