// Finds the newest whole checkpoint of a folder, and reads this rank's parts of it one at a time.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/checkpoint/reader.h"
#include "job/cluster.h"
#include "job/compile/job_compiler.h"
#include "job/program.h"

namespace sluice::checkpoint {

struct Loaded {
  Checkpoint checkpoint;
  Reader reader;                     // Of this rank's parts.
  std::vector<std::string> damaged;  // The paths of the newer ones.
  std::vector<std::string> notices;  // About state that only the checkpoint or only the job has.
};

// All ranks call it together, and all get the same checkpoint or the same error.
absl::StatusOr<std::optional<Loaded>> LoadNewest(const std::string& folder, const JobCompiler& compiler,
                                                 const Cluster& cluster);
// Gives `take` this rank's part of each of its variables.
absl::Status ReadParts(Loaded& loaded, const JobCompiler& compiler,
                       const std::function<absl::Status(const std::string& name, const Tensor& part)>& take);

}  // namespace sluice::checkpoint
