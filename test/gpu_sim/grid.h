// Runs a kernel's grid on the CPU, with a fibre for each thread of a block.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace sluice::gpu_sim {

// Each warp runs as far ahead of the others as barriers allow, so a missing one changes the result. Fails if
// threads do not all reach the same barrier or shuffle. One call at a time.
absl::Status RunGrid(int64_t blocks, int threads, bool backwards, const std::function<void()>& thread);

}  // namespace sluice::gpu_sim
