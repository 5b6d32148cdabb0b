// Finds GPUs and the CUDA plug-in, so that the engine itself starts without NVIDIA's libraries.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/communicator.h"
#include "core/backend/device.h"

namespace sluice {

struct CudaPlugin {
  absl::StatusOr<std::unique_ptr<Device>> (*create_device)(int ordinal);
  // All ranks call it together.
  absl::StatusOr<std::unique_ptr<Communicator>> (*create_communicator)(Peers&, Device&);
};

// Asks the driver, and needs no plug-in. A driver that is installed but broken counts as one GPU, so that
// the job goes on to LoadCudaPlugin, which says what is wrong, and not to the CPU.
int VisibleGpus();

// Their UUIDs in hexadecimal, by ordinal. Unlike ordinals, these mean the same in every process.
absl::StatusOr<std::vector<std::string>> VisibleGpuIds();

// Loads libsluice_cuda.so from beside libsluice.so, for the life of the process. Fails unless there is a
// working driver and a GPU.
absl::StatusOr<const CudaPlugin*> LoadCudaPlugin();

}  // namespace sluice

// The plug-in's one entry point. Its number changes whenever an interface in core/ does.
extern "C" const sluice::CudaPlugin* SluiceCudaPluginV5();
