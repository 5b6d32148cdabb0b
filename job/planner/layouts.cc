#include "job/planner/layouts.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "job/record/recorder.h"
#include "scheduler/rewrite/layers.h"

namespace sluice {
namespace {

constexpr int64_t kMostMicroBatches = 1 << 16;

std::vector<int> Divisors(int64_t number, int64_t most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

template <typename T>
std::vector<T> Choices(const std::optional<T>& given, std::vector<T> all) {
  if (given) return {*given};
  return all;
}

absl::Status CheckCounts(const Problem& problem, const Strategy& given) {
  const int64_t batch = KindsToPrepare(problem.spec)[0].batch;
  if (given.tensor < 1)
    return WithCause({Cause::Kind::kTensor}, Invalid("the number of tensor-parallel ranks is ", given.tensor,
                                                     ", but must be at least 1"));
  if (given.pipeline < 1)
    return WithCause({Cause::Kind::kPipeline}, Invalid("the number of pipeline stages is ", given.pipeline,
                                                       ", but must be at least 1"));
  if (given.micro_batches < 1 || given.micro_batches > kMostMicroBatches) {
    return WithCause({Cause::Kind::kMicroBatches},
                     Invalid("the number of micro-batches is ", given.micro_batches,
                             ", but must be from 1 to ", kMostMicroBatches));
  }
  if (batch % given.micro_batches != 0) {
    return WithCause({Cause::Kind::kMicroBatches},
                     Invalid("the number of micro-batches is ", given.micro_batches,
                             ", but must divide the batch, which is ", batch));
  }
  const int64_t together = int64_t{given.tensor} * given.pipeline;
  if (problem.ranks % together == 0) return absl::OkStatus();
  const bool tensor_fits = problem.ranks % given.tensor == 0;
  return WithCause(
      {tensor_fits ? Cause::Kind::kPipeline : Cause::Kind::kTensor},
      Invalid("the number of ", tensor_fits ? "pipeline stages" : "tensor-parallel ranks", " is ",
              tensor_fits ? given.pipeline : given.tensor, ", but tensor times pipeline (", given.tensor,
              " x ", given.pipeline, ") must divide the number of ranks, which is ", problem.ranks,
              " and not a multiple of ", together));
}

// Few keys changed, and then by small factors.
std::pair<int, double> Distance(const Strategy& given, const Strategy& other) {
  std::pair<int, double> distance;
  for (int Strategy::* key : {&Strategy::tensor, &Strategy::pipeline, &Strategy::micro_batches}) {
    const double wanted = std::max(given.*key, 1);
    const double offered = other.*key;
    distance.first += wanted != offered;
    distance.second += std::log(std::max(wanted, offered) / std::min(wanted, offered));
  }
  return distance;
}

// Placement knows the model's own rules: a layer for each stage, and a weight to split.
absl::Status CheckModelAllows(const Problem& problem, const Strategy& layout) {
  JobSpec quiet = problem.spec;
  quiet.dump_folder.clear();
  return JobCompiler(quiet, problem.target, problem.rates, layout, 0)
      .CompileGlobalStep(KindsToPrepare(quiet)[0])
      .status();
}

absl::Status WithNearest(const Problem& problem, const Strategy& given, const absl::Status& refusal) {
  constexpr size_t kMostTries = 12;
  ASSIGN_OR_RETURN(std::vector<Strategy> layouts,
                   AllLayouts(problem, {.shard = given.shard, .recompute = given.recompute}));
  const Strategy simplest = layouts.front();
  std::ranges::stable_sort(layouts, {}, [&](const Strategy& other) { return Distance(given, other); });
  layouts.resize(std::min(layouts.size(), kMostTries));
  layouts.push_back(simplest);
  for (const Strategy& layout : layouts) {
    if (CheckModelAllows(problem, layout).ok())
      return Reworded(refusal, refusal.message(), "; the nearest layout that works is ", ToString(layout));
  }
  return refusal;
}

}  // namespace

std::optional<int64_t> Problem::limit() const {
  if (spec.memory_limit && available_bytes) return std::min(*spec.memory_limit, *available_bytes);
  return spec.memory_limit ? spec.memory_limit : available_bytes;
}

std::string_view NameOf(Shard shard) {
  constexpr std::string_view kNames[] = {"none", "optimizer", "gradients", "parameters"};
  return kNames[static_cast<size_t>(shard)];
}

std::string ToString(const Strategy& strategy) {
  return absl::StrFormat("{tensor: %d, pipeline: %d, micro_batches: %d, shard: %s, recompute: %v}",
                         strategy.tensor, strategy.pipeline, strategy.micro_batches, NameOf(strategy.shard),
                         strategy.recompute);
}

Parallel ParallelOf(const Strategy& strategy) {
  return {strategy.tensor, strategy.pipeline, strategy.micro_batches, strategy.shard, strategy.recompute};
}

bool Simpler(const Strategy& a, const Strategy& b) {
  const auto key = [](const Strategy& s) {
    return std::tuple(s.recompute, s.pipeline, s.tensor, s.micro_batches, s.shard);
  };
  return key(a) < key(b);
}

absl::StatusOr<Strategy> GivenLayout(const Problem& problem) {
  const Parallel& keys = problem.spec.parallel;
  Strategy given{.tensor = keys.tensor.value_or(1),
                 .pipeline = keys.pipeline.value_or(1),
                 .micro_batches = keys.micro_batches.value_or(1),
                 .shard = keys.shard.value_or(Shard::kNone),
                 .recompute = keys.recompute.value_or(false)};
  absl::Status status = CheckCounts(problem, given);
  if (status.ok()) given.data = problem.ranks / given.tensor / given.pipeline;
  if (status.ok() && given.data < problem.ranks) status = CheckModelAllows(problem, given);
  if (absl::IsInvalidArgument(status)) return WithNearest(problem, given, status);
  RETURN_IF_ERROR(status);
  return given;
}

absl::StatusOr<std::vector<Strategy>> AllLayouts(const Problem& problem, const Parallel& keys) {
  ASSIGN_OR_RETURN(const Graph forward,
                   Recorder::Record(problem.spec, KindsToPrepare(problem.spec)[0], Strategy()));
  const int layers = CountLayers(forward);
  const bool trains = problem.spec.trains();
  const std::vector<int> micro_batches =
      Choices(keys.micro_batches,
              Divisors(std::max<int64_t>(KindsToPrepare(problem.spec)[0].batch, 1), kMostMicroBatches));
  std::vector<Strategy> layouts;
  const auto add_variants = [&](int data, int tensor, int pipeline) {
    std::vector<Shard> shards{Shard::kNone};
    if (data > 1 && trains) shards.insert(shards.end(), {Shard::kOptimizer, Shard::kGradients});
    if (data > 1) shards.push_back(Shard::kParameters);
    for (const int micro : micro_batches) {
      for (const Shard shard : Choices(keys.shard, shards)) {
        layouts.push_back({data, tensor, pipeline, micro, shard, keys.recompute.value_or(false)});
        if (trains && !keys.recompute.has_value())
          layouts.push_back({data, tensor, pipeline, micro, shard, true});
      }
    }
  };
  for (const int pipeline : Choices(keys.pipeline, Divisors(problem.ranks, std::max(layers, 1)))) {
    for (const int tensor : Choices(keys.tensor, Divisors(problem.ranks, problem.ranks))) {
      if (problem.ranks / pipeline % tensor == 0)
        add_variants(problem.ranks / pipeline / tensor, tensor, pipeline);
    }
  }
  std::ranges::sort(layouts, Simpler);
  return layouts;
}

}  // namespace sluice
