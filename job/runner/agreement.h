// Checks that all ranks do the same. All call each of these together, and get the same error.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "job/cluster.h"
#include "job/compile/job_compiler.h"

namespace sluice {

absl::Status CheckRanksMatch(const Cluster& cluster, const JobSpec& spec, const Target& target,
                             const Strategy& strategy, const std::vector<StepKind>& kinds,
                             const std::vector<CompiledStep>& steps);

// That the next step is of one kind, which all have `compiled` or none, or is refused for one reason. For the
// loader's thread, or any while no step runs.
absl::Status CheckSameKind(const Cluster& cluster, const absl::StatusOr<StepKind>& kind, bool compiled);

// That the inputs with no batch axis are equal, once a step's buffers are loaded. For the loader's thread.
absl::Status CheckSameShared(const Cluster& cluster, const std::vector<Port>& inputs,
                             std::span<void* const> buffers);

}  // namespace sluice
