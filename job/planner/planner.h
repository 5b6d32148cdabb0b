// Settles how a job is spread over its ranks, and says what that costs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/target.h"
#include "job/builder.h"
#include "job/cluster.h"
#include "job/record/job_spec.h"

namespace sluice {

struct Decision {
  Strategy strategy;
  Rates rates;
  std::vector<std::string> notices;  // What the user should know about it.
};

// All ranks call it together, and all get the same decision or error.
absl::StatusOr<Decision> Decide(const JobSpec& spec, const Target& target, const Cluster& cluster,
                                int64_t available_bytes);

}  // namespace sluice
