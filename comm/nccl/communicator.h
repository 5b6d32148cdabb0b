#pragma once

#include <memory>

#include "core/communicator.h"

namespace sluice {

// All ranks call this together, each with a CUDA device. It returns once NCCL has made its connections.
absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(Peers& peers, Device& device);

}  // namespace sluice
