// Finds the newest whole checkpoint of a folder, and reads this rank's parts of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/cluster.h"
#include "job/job_compiler.h"
#include "job/program.h"

namespace sluice::checkpoint {

struct Loaded {
  Checkpoint checkpoint;
  Tensors parts;                     // One for each of this rank's variables.
  std::vector<std::string> damaged;  // The paths of the newer ones.
  std::vector<std::string> notices;  // About state that only the checkpoint or only the job has.
};

// All ranks call it together, and all get the same checkpoint or the same error.
absl::StatusOr<std::optional<Loaded>> LoadNewest(const std::string& folder, const JobCompiler& compiler,
                                                 const Cluster& cluster);

}  // namespace sluice::checkpoint
