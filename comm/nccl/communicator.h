#pragma once

#include <memory>

#include "core/backend/communicator.h"

namespace sluice {

// For a CUDA device. Its Connect returns once NCCL has made its connections and loaded its kernels.
absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(Peers& peers, Device& device);

}  // namespace sluice
