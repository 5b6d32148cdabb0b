// A libcuda.so.1 that only counts GPUs. A program that links it never finds the real one.
// cuDNN finds it too, prints the symbols that it lacks, and goes on as it does with no driver.
#pragma once

namespace sluice::gpu_sim {

// `init_result` is the CUresult of cuInit; with 0 and no GPUs, it is that for no device.
void SetDriver(int init_result, int gpus);
// The calling thread's GPU 0 is from now on this one of the host's, as if a launcher had hidden the earlier
// ones.
void SetFirstVisibleGpu(int gpu);

}  // namespace sluice::gpu_sim
