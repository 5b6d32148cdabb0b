#pragma once

#include "job/generator.h"
#include "job/setup/job_options.h"

namespace sluice {

// Generator::Load, with all that a command may say.
absl::StatusOr<Generator> OpenGenerator(const JobOptions& job, const Cluster& cluster);

}  // namespace sluice
