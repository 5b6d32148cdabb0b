// A job file's `optimizer`.
#pragma once

#include "job/builder.h"
#include "job/config/job_file.h"
#include "job/setup/model/family.h"

namespace sluice {

// For a run of so many steps. It minimises the output "loss".
absl::Status AddOptimizerOf(const JobFile& file, const Family& family, int64_t steps, JobBuilder& builder);

}  // namespace sluice
