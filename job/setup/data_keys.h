#pragma once

#include "absl/status/status.h"
#include "job/config/job_file.h"
#include "job/program.h"

namespace sluice {

// Refuses any key of `data` that this mode's source could not honour.
absl::Status CheckDataKeys(const JobFile& file, Mode mode);

}  // namespace sluice
