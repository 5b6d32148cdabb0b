#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "job/cuda/loader.h"
#include "test/gpu_sim/simulation.h"

namespace sluice::gpu_sim {

inline const CudaPlugin& Plugin() { return *LoadCudaPlugin().value(); }

inline void ExpectNoFaults(const Simulation& simulation) {
  for (const Fault& fault : simulation.faults()) ADD_FAILURE() << fault.message;
}

inline void ExpectFault(const Simulation& simulation, FaultKind kind) {
  EXPECT_GT(std::ranges::count(simulation.faults(), kind, &Fault::kind), 0);
}

}  // namespace sluice::gpu_sim
