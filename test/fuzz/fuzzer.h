// A seeded loop that gives a parser changed inputs, and keeps those that reach new code.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "test/fuzz/mutator.h"

namespace sluice::fuzz {

// Targets keep their files in the current folder.
struct Target {
  // OK if the parser accepts the bytes, and InvalidArgument if it refuses them. Any other error is a fault.
  std::function<absl::Status(const std::string& bytes)> parse;
  std::vector<std::string> seeds;  // All valid.
  std::vector<std::string> words;
  std::function<void(Mutator&, std::string&)> mutate = &Mutator::Bytes;
  size_t max_input_bytes = 1 << 12;
  int64_t max_allocation_bytes = 1 << 23;
  int max_cpu_seconds = 5;
};

// For a step that cannot fail once the file has been accepted.
absl::Status MustWork(const absl::Status& status);

// As `target.parse`, but it is a fault too to throw, to take long or to ask for much memory at once. An input
// that hangs ends the process with SIGALRM.
absl::Status Check(const Target& target, const std::string& bytes);

struct Options {
  uint64_t seed = 1;
  int64_t inputs = std::numeric_limits<int64_t>::max();
  double seconds = std::numeric_limits<double>::infinity();
  // Holds each input while it is parsed, so that it is there after any kind of death. Stays only after a
  // fault.
  std::string input_path;
};

struct Summary {
  int64_t inputs = 0;  // Beyond the seeds.
  int64_t accepted = 0;
  int64_t seed_edges = 0;
  int64_t edges = 0;
};

// Stops at the first fault.
absl::StatusOr<Summary> Fuzz(const Target& target, const Options& options);

}  // namespace sluice::fuzz
