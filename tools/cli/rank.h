// What the command does in a process that a launcher has made one rank.
#pragma once

#include "absl/status/statusor.h"
#include "tools/cli/arguments.h"

namespace sluice {

// Prints an error, and returns the status to exit with.
int Report(const absl::Status& status);

// For a command whose result is what it prints: also fails if that was not written, as on a full disk.
absl::Status CheckPrinted(const absl::Status& status);

// For `run`, `generate`, `bench` and `doctor`. Returns the status to exit with, or an error that has not been
// printed.
absl::StatusOr<int> RunRank(const Arguments& arguments);

// Whether this process is to be one rank, when so many are wanted on its node.
bool StaysRank(int ranks_on_node);
// Starts this node's ranks. As one Slurm task for each node, it takes the other nodes from Slurm.
absl::StatusOr<int> LaunchRanks(LaunchOptions options, const std::vector<std::string>& command);

// For `launch`. Returns only if it fails.
absl::Status BecomeProgram(const Arguments& arguments);

}  // namespace sluice
