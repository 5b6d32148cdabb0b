// How two copies of a job differ: on two ranks, or before and after a checkpoint.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/cluster.h"
#include "job/program.h"
#include "job/train/job_setup.h"

namespace sluice {

// The note that holds the job's YAML.
inline constexpr char kJobNote[] = "job";

// Every rank calls it, and gets the same error. Paths may differ, and so may keys that concern one host.
absl::Status CheckRanksAgree(const JobSetup& setup, const Cluster& cluster);

// What a checkpoint keeps of the job and its data.
Notes DescribeJob(const JobSetup& setup);

// Refuses a job that has another model, or other samples, than the `earlier` one that is kept at `path`.
// Otherwise gives a sentence for each change that affects the results.
absl::StatusOr<std::vector<std::string>> ChangesSince(const JobSetup& setup, const Notes& earlier,
                                                      const std::string& path);

}  // namespace sluice
