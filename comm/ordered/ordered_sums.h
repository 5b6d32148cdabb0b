#pragma once

#include <memory>

#include "core/backend/communicator.h"

namespace sluice {

// As `inner`, but each sum of f32, f16 or bf16 adds the ranks' terms one after another, from the first. The
// terms travel by sends and receives, and the device's own kernels add them.
std::unique_ptr<Communicator> WithOrderedSums(std::unique_ptr<Communicator> inner, int rank, Device& device);

}  // namespace sluice
