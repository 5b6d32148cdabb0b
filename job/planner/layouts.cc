#include "job/planner/layouts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/ops/attention.h"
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

absl::Status CheckRanks(const Problem& problem, const Strategy& given) {
  const std::tuple<Cause::Kind, std::string_view, int> factors[] = {
      {Cause::Kind::kTensor, "tensor-parallel ranks", given.tensor},
      {Cause::Kind::kContext, "ranks for each sequence", given.context},
      {Cause::Kind::kPipeline, "pipeline stages", given.pipeline},
      {Cause::Kind::kExpert, "ranks that divide the experts", given.expert},
      {Cause::Kind::kInterleave, "chunks on each stage", given.interleave}};
  for (const auto& [kind, what, count] : factors) {
    if (count < 1 || count > kMaxRanks)
      return WithCause({kind}, Invalid("the number of ", what, " is ", count, ", but must be ",
                                       count < 1 ? "at least 1" : "at most 65536"));
  }
  const int64_t together = int64_t{given.tensor} * given.context * given.pipeline;
  const bool context = given.context > 1;
  for (int64_t product = 1; const auto& [kind, what, count] : std::span(factors).first(3)) {
    product *= count;
    if (problem.ranks % product == 0) continue;
    return WithCause({kind}, Invalid("the number of ", what, " is ", count, ", but tensor times ",
                                     context ? "context times " : "", "pipeline (", given.tensor, " x ",
                                     context ? absl::StrCat(given.context, " x ") : "", given.pipeline,
                                     ") must divide the number of ranks, which is ", problem.ranks,
                                     " and not a multiple of ", together));
  }
  if (const int64_t data = problem.ranks / together; data % given.expert != 0)
    return WithCause(
        {Cause::Kind::kExpert},
        Invalid(given.expert,
                " ranks divide the experts, but must divide the number of data-parallel ranks, which is ",
                data));
  if (given.interleave > 1 && given.pipeline == 1)
    return WithCause({Cause::Kind::kInterleave}, Invalid("interleave is ", given.interleave,
                                                         ", but needs a pipeline of at least 2 stages"));
  return absl::OkStatus();
}

absl::Status CheckMicroBatches(const Problem& problem, int micro_batches) {
  const int64_t batch = KindsToPrepare(problem.spec)[0].batch;
  const auto refuse = [&](const auto&... rule) {
    return WithCause({Cause::Kind::kMicroBatches},
                     Invalid("the number of micro-batches is ", micro_batches, ", but must ", rule...));
  };
  if (micro_batches < 1 || micro_batches > kMostMicroBatches)
    return refuse("be from 1 to ", kMostMicroBatches);
  return batch % micro_batches == 0 ? absl::OkStatus() : refuse("divide the batch, which is ", batch);
}

// Gives each rank as many micro-batches as it has shares.
absl::Status DealShares(const JobSpec& spec, int shares, Strategy& given) {
  const Parallel& keys = spec.parallel;
  const auto refuse = [&](Cause::Kind kind, const auto&... why) {
    return WithCause({kind}, Invalid("fixed_shares is ", shares, why...));
  };
  if (given.expert > 1)
    return refuse(
        Cause::Kind::kExpert,
        ", but ranks that divide the experts sum over several shares at once; leave out one of the two keys");
  if (keys.gradient_traffic == GradientTraffic::kBf16)
    return refuse(Cause::Kind::kFixedShares,
                  ", but gradient_traffic: bf16 rounds differently on each number of ranks; leave out one of "
                  "the two keys");
  if (spec.sync_batch_norm)
    return refuse(Cause::Kind::kFixedShares,
                  ", which batch norm normalises one by one, but sync_batch_norm is set; leave out one of "
                  "the two keys");
  if (shares % given.data != 0)
    return refuse(Cause::Kind::kFixedShares,
                  ", but must be a multiple of the number of data-parallel ranks, which is ", given.data);
  given.micro_batches = shares / given.data;
  if (keys.micro_batches.value_or(given.micro_batches) == given.micro_batches) return absl::OkStatus();
  return refuse(Cause::Kind::kMicroBatches, ", which gives each rank ", given.micro_batches,
                " micro-batches and not ", *keys.micro_batches, "; leave out micro_batches");
}

// What decides the kinds of parallelism that a model allows.
struct Makeup {
  int layers = 0;
  int64_t experts = 0;  // A number that divides those of each layer, or 0.
  int64_t heads = 0;
  int64_t tokens = 0;  // In the longest sequence that it attends to.
};

absl::StatusOr<Makeup> MakeupOf(const Problem& problem) {
  ASSIGN_OR_RETURN(const Graph forward,
                   Recorder::Record(problem.spec, KindsToPrepare(problem.spec)[0], Strategy()));
  Makeup makeup{CountLayers(forward)};
  for (const Node& node : forward.nodes) {
    if (node.op == &ops::kRoutedMatMul)
      makeup.experts = std::gcd(makeup.experts, forward.shape(node.inputs[1])[0]);
    if (node.op != &ops::kAttention) continue;
    makeup.heads = std::gcd(makeup.heads, forward.shape(node.inputs[0])[1]);
    makeup.tokens = std::max(makeup.tokens, forward.shape(node.inputs[0])[2]);
  }
  return makeup;
}

// Few keys changed, and then by small factors.
std::pair<int, double> Distance(const Strategy& given, const Strategy& other) {
  std::pair<int, double> distance;
  for (int Strategy::* key : {&Strategy::tensor, &Strategy::pipeline, &Strategy::micro_batches,
                              &Strategy::expert, &Strategy::context, &Strategy::interleave}) {
    const double wanted = std::max(given.*key, 1);
    const double offered = other.*key;
    distance.first += wanted != offered;
    distance.second += std::log(std::max(wanted, offered) / std::min(wanted, offered));
  }
  return distance;
}

// Placement knows the model's own rules: a layer for each stage, and a weight to split.
absl::Status CheckModelAllows(const Problem& problem, const Strategy& layout) {
  if (layout.expert > 1) {
    ASSIGN_OR_RETURN(const Makeup makeup, MakeupOf(problem));
    if (makeup.experts == 0)
      return WithCause(
          {Cause::Kind::kExpert},
          Invalid(layout.expert, " ranks are to divide the experts, but the model has no layer of them"));
  }
  JobSpec quiet = problem.spec;
  quiet.dump_folder.clear();
  return JobCompiler(quiet, problem.target, problem.rates, layout, 0)
      .CompileGlobalStep(KindsToPrepare(quiet)[0])
      .status();
}

absl::Status WithNearest(const Problem& problem, const Strategy& given, const absl::Status& refusal) {
  constexpr size_t kMostTries = 12;
  Parallel kept{
      .shard = given.shard, .recompute = given.recompute, .fixed_shares = problem.spec.parallel.fixed_shares};
  ASSIGN_OR_RETURN(std::vector<Strategy> layouts, AllLayouts(problem, kept));
  // These two may have values that `auto` would not try.
  kept.context = std::clamp(given.context, 1, problem.ranks);
  kept.interleave = std::max(given.interleave, 1);
  if (kept.context > 1 || kept.interleave > 1) {
    ASSIGN_OR_RETURN(const std::vector<Strategy> closer, AllLayouts(problem, kept));
    layouts.insert(layouts.end(), closer.begin(), closer.end());
  }
  if (layouts.empty()) return refusal;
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

std::string DescribeKeys(const Parallel& keys) {
  std::vector<std::string> given;
  if (keys.tensor) given.push_back(absl::StrCat("tensor: ", *keys.tensor));
  if (keys.pipeline) given.push_back(absl::StrCat("pipeline: ", *keys.pipeline));
  if (keys.micro_batches) given.push_back(absl::StrCat("micro_batches: ", *keys.micro_batches));
  if (keys.expert) given.push_back(absl::StrCat("expert: ", *keys.expert));
  if (keys.context) given.push_back(absl::StrCat("context: ", *keys.context));
  if (keys.interleave) given.push_back(absl::StrCat("interleave: ", *keys.interleave));
  if (keys.fixed_shares) given.push_back(absl::StrCat("fixed_shares: ", *keys.fixed_shares));
  if (keys.shard) given.push_back(absl::StrCat("shard: ", NameOf(*keys.shard)));
  if (keys.recompute.has_value()) given.push_back(absl::StrFormat("recompute: %v", *keys.recompute));
  if (keys.gradient_traffic == GradientTraffic::kBf16) given.emplace_back("gradient_traffic: bf16");
  if (keys.automatic) given.emplace_back("auto: true");
  return absl::StrCat("{", absl::StrJoin(given, ", "), "}");
}

std::string ToString(const Strategy& strategy) {
  std::string text =
      absl::StrFormat("{tensor: %d, pipeline: %d, %s: %d, shard: %s, recompute: %v", strategy.tensor,
                      strategy.pipeline, strategy.fixed_shares ? "fixed_shares" : "micro_batches",
                      strategy.micro_batches * (strategy.fixed_shares ? strategy.data : 1),
                      NameOf(strategy.shard), strategy.recompute);
  for (const auto& [key, count] : {std::pair("expert", strategy.expert),
                                   {"context", strategy.context},
                                   {"interleave", strategy.interleave}}) {
    if (count > 1) absl::StrAppend(&text, ", ", key, ": ", count);
  }
  return text + "}";
}

std::string RanksInWords(const Strategy& strategy, std::string_view times) {
  return absl::StrCat(strategy.pipeline, " pipeline", times, strategy.data, " data", times,
                      strategy.context > 1 ? absl::StrCat(strategy.context, " context", times) : "",
                      strategy.tensor, " tensor");
}

Parallel ParallelOf(const Strategy& s) {
  Parallel keys{s.tensor, s.pipeline, s.micro_batches, s.shard, s.recompute};
  keys.expert = s.expert;
  keys.context = s.context;
  keys.interleave = s.interleave;
  if (s.fixed_shares) keys.fixed_shares = s.micro_batches * s.data;
  return keys;
}

bool Simpler(const Strategy& a, const Strategy& b) {
  const auto key = [](const Strategy& s) {
    return std::tuple(s.recompute, s.interleave, s.context, s.expert, s.pipeline, s.tensor, s.micro_batches,
                      s.shard);
  };
  return key(a) < key(b);
}

absl::StatusOr<Strategy> GivenLayout(const Problem& problem) {
  const Parallel& keys = problem.spec.parallel;
  Strategy given{.tensor = keys.tensor.value_or(1),
                 .pipeline = keys.pipeline.value_or(1),
                 .micro_batches = keys.micro_batches.value_or(1),
                 .shard = keys.shard.value_or(Shard::kNone),
                 .recompute = keys.recompute.value_or(false),
                 .expert = keys.expert.value_or(1),
                 .context = keys.context.value_or(1),
                 .interleave = keys.interleave.value_or(1),
                 .fixed_shares = keys.fixed_shares.has_value()};
  if (const int shares = keys.fixed_shares.value_or(1); shares < 1 || shares > kMostMicroBatches)
    return WithCause({Cause::Kind::kFixedShares},
                     Invalid("fixed_shares is ", shares, ", but must be from 1 to ", kMostMicroBatches));
  // `auto` may yet choose the pipeline that interleaving needs, or that leaves few enough data ranks.
  const bool open = keys.automatic && !keys.pipeline;
  if (open && given.interleave > 1) given.interleave = 1;
  absl::Status status =
      keys.fixed_shares ? absl::OkStatus() : CheckMicroBatches(problem, given.micro_batches);
  if (status.ok()) status = CheckRanks(problem, given);
  if (status.ok()) given.data = problem.ranks / given.tensor / given.context / given.pipeline;
  if (status.ok() && keys.fixed_shares) {
    if (open) given.data = std::gcd(given.data, *keys.fixed_shares);
    RETURN_IF_ERROR(DealShares(problem.spec, *keys.fixed_shares, given));
  }
  if (status.ok() && (given.tensor * given.context * given.pipeline * given.expert > 1))
    status = CheckModelAllows(problem, given);
  if (absl::IsInvalidArgument(status)) return WithNearest(problem, given, status);
  RETURN_IF_ERROR(status);
  return given;
}

absl::StatusOr<std::vector<Strategy>> AllLayouts(const Problem& problem, const Parallel& keys) {
  // Below this, a share of a sequence keeps no device busy.
  constexpr int64_t kFewestTokens = 4096;
  ASSIGN_OR_RETURN(const Makeup model, MakeupOf(problem));
  const bool trains = problem.spec.trains();
  const bool fixed = keys.fixed_shares.has_value();
  std::vector<Strategy> layouts{{.fixed_shares = fixed}};
  const auto vary = [&]<typename T>(T Strategy::* key, const std::optional<T>& given, auto choices) {
    for (Strategy layout : std::exchange(layouts, {})) {
      for (const T choice : Choices<T>(given, choices(layout))) {
        layout.*key = choice;
        layouts.push_back(layout);
      }
    }
  };
  using Counts = std::vector<int>;
  // The bits depend on the tensor and the context, so with fixed shares those are the user's to choose.
  vary(&Strategy::pipeline, keys.pipeline,
       [&](const Strategy&) { return Divisors(problem.ranks, std::max(model.layers, 1)); });
  vary(&Strategy::tensor, keys.tensor,
       [&](const Strategy&) { return Divisors(problem.ranks, fixed ? 1 : problem.ranks); });
  vary(&Strategy::context, keys.context, [&](const Strategy& s) {
    return Divisors(
        problem.ranks,
        fixed ? 1 : std::max<int64_t>(std::min(model.tokens / kFewestTokens, model.heads / s.tensor), 1));
  });
  for (Strategy& s : layouts) s.data = problem.ranks / s.pipeline / s.tensor / s.context;
  std::erase_if(layouts, [&](const Strategy& s) {
    return s.ranks() != problem.ranks || keys.fixed_shares.value_or(s.data) % s.data != 0;
  });
  vary(&Strategy::expert, keys.expert, [&](const Strategy& s) {
    return fixed || model.experts == 0 ? Counts{1} : Divisors(model.experts, s.data);
  });
  const Counts parts =
      Divisors(std::max<int64_t>(KindsToPrepare(problem.spec)[0].batch, 1), kMostMicroBatches);
  vary(&Strategy::micro_batches, fixed ? std::nullopt : keys.micro_batches,
       [&](const Strategy& s) { return fixed ? Counts{*keys.fixed_shares / s.data} : parts; });
  vary(&Strategy::interleave, keys.interleave, [&](const Strategy& s) {
    const bool helps = trains && s.pipeline > 1 && s.micro_batches % s.pipeline == 0;
    return Divisors(4, helps ? std::max(model.layers / s.pipeline / 2, 1) : 1);
  });
  std::erase_if(layouts, [](const Strategy& s) {
    return s.data % s.expert != 0 || (s.interleave > 1 && s.pipeline == 1);
  });
  vary(&Strategy::shard, keys.shard, [&](const Strategy& s) {
    if (s.data * s.context == 1) return std::vector{Shard::kNone};
    return trains ? std::vector{Shard::kNone, Shard::kOptimizer, Shard::kGradients, Shard::kParameters}
                  : std::vector{Shard::kNone, Shard::kParameters};
  });
  vary(&Strategy::recompute, keys.recompute,
       [&](const Strategy&) { return trains ? std::vector{false, true} : std::vector{false}; });
  std::ranges::sort(layouts, Simpler);
  return layouts;
}

}  // namespace sluice
