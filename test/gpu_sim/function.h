#pragma once

namespace sluice::gpu_sim {

// A __global__ function with one parameter, compiled for the CPU.
struct Function {
  int argument_bytes = 0;
  void (*run_thread)(const void* arguments) = nullptr;
};

}  // namespace sluice::gpu_sim
