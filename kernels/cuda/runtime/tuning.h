// Chooses among the ways in which a library can run an op.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

// An error says why it will not do.
using Preparing = std::function<absl::StatusOr<Launcher>()>;

struct Candidate {
  // Equal for the same kernel and for no other, in each run with one GPU and one version of the library.
  std::string name;
  Preparing prepare;
};

// Success, or a want of memory: no other candidate would fare better.
inline bool IsFinal(const absl::Status& status) { return status.ok() || absl::IsResourceExhausted(status); }

// Both of these need at least one candidate, and log what becomes of each.

// The first that survives a trial run. Heuristics suggest some that fail only then.
absl::StatusOr<Launcher> FirstThatRuns(const Preparation& preparation, std::vector<Candidate> candidates);

// The fastest of the first few that run, and of `fallback`, whose results they must give. The choice is kept
// for `library`, which names a version too. Nothing is timed if the op is "repeatable" or tuning is off: the
// first that runs is taken, or `fallback` if its results differ.
absl::StatusOr<Launcher> Fastest(const Preparation& preparation, std::string_view library,
                                 std::vector<Candidate> candidates, const std::optional<Candidate>& fallback);

}  // namespace sluice::cuda
