// The ways in which a job may be spread over its ranks, and a rough guess at what each costs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/target.h"
#include "core/graph/graph.h"
#include "job/compile/job_compiler.h"
#include "job/record/job_spec.h"

namespace sluice {

// A job and the machine that it is to be laid out on.
struct Problem {
  const JobSpec& spec;
  const Target& target;
  Rates rates;
  int ranks = 1;
  std::optional<int64_t> available_bytes;  // On each rank's device, if there is one.

  JobCompiler Compiler(const Strategy& strategy) const { return {spec, target, rates, strategy, 0}; }
  // The lower of `available_bytes` and the job's own limit.
  std::optional<int64_t> limit() const;
};

// ---- layouts.cc

std::string_view NameOf(Shard shard);
// As in a job file: "{tensor: 2, pipeline: 1, micro_batches: 4, shard: none, recompute: false}". The other
// keys show where they are used.
std::string ToString(const Strategy& strategy);
std::string DescribeKeys(const Parallel& keys);  // Those that are set, as a job file has them.
// "2 pipeline x 4 data x 8 tensor"
std::string RanksInWords(const Strategy& strategy, std::string_view times);
Parallel ParallelOf(const Strategy& strategy);
// Whether `a` is to be preferred when both are as good.
bool Simpler(const Strategy& a, const Strategy& b);

// The job's own keys, with defaults for those that are unset. A refusal names the nearest layout that works.
absl::StatusOr<Strategy> GivenLayout(const Problem& problem);
// All that obey the rules and agree with the keys that are set, simplest first. It leaves out a `shard` or a
// `recompute` that would do nothing.
absl::StatusOr<std::vector<Strategy>> AllLayouts(const Problem& problem, const Parallel& keys);

// The fewest with which every stage holds as many activations as it ever will.
inline int SteadyMicroBatches(const Strategy& strategy) {
  return std::max(strategy.pipeline * std::min(strategy.interleave, 2), 3);
}
// Whether a step of so many nodes, before it is unrolled, is worth extrapolating from that many and from two.
inline bool IsLong(const Strategy& strategy, int64_t nodes) {
  constexpr int64_t kMostUnrolled = 50'000;
  return strategy.micro_batches > SteadyMicroBatches(strategy) + 2 &&
         nodes * strategy.micro_batches > kMostUnrolled;
}

// ---- sketch.cc

// A few sums over the one-rank step, from which any layout's costs follow at once. The guesses only tell the
// search what to compile first.
class Sketch {
 public:
  static absl::StatusOr<Sketch> Of(const Problem& problem);

  // No plan for this layout is faster, or keeps less between steps.
  double LeastSeconds(const Strategy& strategy) const;
  double LeastBytes(const Strategy& strategy) const;

  double GuessSeconds(const Strategy& strategy) const;
  double GuessArenaBytes(const Strategy& strategy) const;
  // The work of compiling a rank of each stage, in nodes.
  int64_t CompileWork(const Strategy& strategy) const;

 private:
  void AddVariables(const Graph& graph);
  void AddNodes(const Graph& graph);
  double RowFraction(const Strategy& strategy) const;
  double StageFraction(const Strategy& strategy) const;
  double Held(const Strategy& strategy, Shard level) const;

  Rates rates_;
  int64_t batch_ = 1;
  int64_t layers_ = 1;
  int64_t nodes_ = 0;
  int64_t plans_ = 1;
  bool trains_ = false;

  // These four are bytes.
  double weights_ = 0;
  double trained_ = 0;
  double optimizer_ = 0;
  double largest_weight_ = 0;
  double experts_share_ = 0;  // Of the weights.

  // Of the forward pass over the whole batch.
  double kernels_ = 0;
  double products_ = 0;         // The kernels that do arithmetic with a weight.
  double product_seconds_ = 0;  // Without the reading of weights.
  double other_seconds_ = 0;
  double narrow_bytes_ = 0;  // The smaller of each product's input and output: what ranks would exchange.
  double kept_bytes_ = 0;    // For the backward pass.
  double largest_activation_ = 0;
  double attended_bytes_ = 0;  // Attention's operands and results.
  double routed_bytes_ = 0;    // The tokens that enter layers of experts.
  double routed_kept_bytes_ = 0;

  double arithmetic_seconds_ = 0;  // Of the whole step.
};

}  // namespace sluice
