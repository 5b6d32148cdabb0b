// Executes one of cuDNN's operation graphs, an operation at a time, as its descriptors say.
#pragma once

#include <functional>

#include "test/gpu_sim/libraries/cudnn_record.h"
#include "test/gpu_sim/timeline.h"

namespace sluice::gpu_sim {

struct CudnnProgram {
  std::vector<Access> accesses;
  std::function<void()> compute;  // Needs neither record any more.
  bool convolves = false;
  int products = 0;  // Attention has several.
  int64_t operations = 0;
};

// With `tf32`, a convolution rounds its f32 operands.
CudnnProgram ProgramOf(const Record& graph, const Record& pack, bool tf32);

}  // namespace sluice::gpu_sim
