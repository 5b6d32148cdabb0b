// How two copies of a job differ: on two ranks, or before and after a checkpoint.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/cluster.h"
#include "job/program.h"
#include "job/train/training_job.h"

namespace sluice {

// Every rank calls it, and gets the same error. Paths may differ, and so may keys that concern one host.
absl::Status CheckRanksAgree(const TrainingJob& job, const Cluster& cluster);

// What a checkpoint keeps of the job, its model and its data: a value for each dotted key.
absl::StatusOr<Notes> DescribeJob(const TrainingJob& job);
// Without the keys that concern one host.
Notes Lasting(Notes keys);

// Refuses a job that `now` has another model, or other samples, than the `earlier` one that is kept at
// `path`. Otherwise gives a sentence for each change that affects the results. Only keys that both have are
// compared, so a release may add, drop or rename one.
absl::StatusOr<std::vector<std::string>> ChangesSince(const TrainingJob& job, const Notes& now,
                                                      const Notes& earlier, const std::string& path);
// Refuses other values in the training samples, which ChangesSince lets pass.
absl::Status CheckSameSamples(const TrainingJob& job, const Notes& now, const Notes& earlier,
                              const std::string& path);

}  // namespace sluice
