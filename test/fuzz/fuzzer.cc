#include "test/fuzz/fuzzer.h"

#include <unistd.h>

#include <chrono>
#include <ctime>
#include <exception>
#include <filesystem>

#include "core/base/status.h"
#include "test/fuzz/probes.h"
#include "test/fuzz/samples.h"

namespace sluice::fuzz {
namespace {

// How much slower than its share of the CPU a busy machine may be.
constexpr int kPatience = 12;

absl::Status ParseOrCatch(const Target& target, const std::string& bytes) {
  try {
    return target.parse(bytes);
  } catch (const std::exception& error) {
    return Failed("it threw: ", error.what());
  }
}

}  // namespace

absl::Status MustWork(const absl::Status& status) {
  return status.ok() ? status : Failed("it was accepted, but then: ", status.message());
}

absl::Status Check(const Target& target, const std::string& bytes) {
  absl::Status status;
  alarm(kPatience * target.max_cpu_seconds);
  const std::clock_t start = std::clock();
  const Allocations allocations = AllocationsOf([&] { status = ParseOrCatch(target, bytes); });
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  alarm(0);
  if (allocations.largest > target.max_allocation_bytes) {
    return Failed("it asked for ", allocations.largest, " bytes at once");
  }
  if (seconds > target.max_cpu_seconds) return Failed("it took ", seconds, " s");
  return status;
}

absl::StatusOr<Summary> Fuzz(const Target& target, const Options& options) {
  const auto start = std::chrono::steady_clock::now();
  Coverage coverage;
  absl::Status status;
  const auto reaches_new_code = [&](const std::string& bytes) {
    Overwrite(options.input_path, bytes);
    return coverage.Grows([&] { status = Check(target, bytes); });
  };
  const auto fault = [&] { return Failed(options.input_path, ": ", status.ToString()); };
  for (const std::string& seed : target.seeds) {
    reaches_new_code(seed);
    if (!status.ok()) return fault();
  }

  Summary summary{.seed_edges = coverage.edges()};
  std::vector<std::string> corpus = target.seeds;
  // Most of a parser lies behind its checks, so half of the inputs start from one that passed them.
  std::vector<std::string> valid = target.seeds;
  Mutator mutator(options.seed, target.words, corpus);
  for (; summary.inputs < options.inputs &&
         std::chrono::steady_clock::now() - start < std::chrono::duration<double>(options.seconds);
       ++summary.inputs) {
    std::string bytes = mutator.Below(2) == 0 ? valid[mutator.Below(valid.size())] : mutator.AnyInput();
    do {
      target.mutate(mutator, bytes);
    } while (mutator.Below(2) == 0);
    if (bytes.size() > target.max_input_bytes) bytes.resize(target.max_input_bytes);
    const bool kept = reaches_new_code(bytes);
    if (!status.ok() && !absl::IsInvalidArgument(status)) return fault();
    if (status.ok()) ++summary.accepted;
    if (kept) corpus.push_back(bytes);
    if (kept && status.ok()) valid.push_back(bytes);
  }
  std::filesystem::remove(options.input_path);
  summary.edges = coverage.edges();
  return summary;
}

}  // namespace sluice::fuzz
