#include "job/planner/planner.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/control/peers.h"
#include "core/backend/mesh.h"
#include "core/base/status.h"
#include "core/ops/ops.h"
#include "job/planner/calibration.h"
#include "job/planner/detailed_plan.h"
#include "job/planner/search.h"
#include "job/ranks/backend.h"
#include "job/ranks/cluster_state.h"
#include "job/record/recorder.h"
#include "kernels/cpu/device.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

struct Choice {
  Strategy strategy;
  Ranking ranking;  // Empty unless the planner chose.
  std::vector<std::string> notices;
};

KnownRates RatesFor(const JobSpec& spec, const Target& target, int local_ranks) {
  const Target::Properties& properties = target.properties();
  Rates built_in = properties.rates;
  if (!properties.separate_memory)
    built_in.ranks_per_host = std::max(built_in.ranks_per_host, AvailableCores());
  KnownRates known = LoadRates(DeviceKey(spec, target, local_ranks), built_in);
  // Tensor cores do tf32 at half the rate of 16-bit floats.
  if (spec.precision == Precision::kTf32 && properties.tf32)
    known.rates.flops_per_second =
        std::max(known.rates.flops_per_second, known.rates.half_flops_per_second / 2);
  return known;
}

std::string DescribeSearch(const Problem& problem, const Ranking& ranking) {
  const Ranking::Entry& best = ranking.entries.front();
  if (ranking.layouts == 1)
    return absl::StrCat("auto had only one layout to choose from: ", ToString(best.strategy));
  return absl::StrCat(
      "auto chose ", ToString(best.strategy), ": ", FormatMilliseconds(best.seconds), " a step in ",
      FormatBytes(best.peak_bytes), ", the best of ",
      ranking.complete ? "all " : absl::StrCat("the ", ranking.entries.size(), " likeliest of "),
      ranking.layouts, " layouts",
      problem.limit() ? " within " + FormatBytes(*problem.limit())
                      : "; with no memory_limit, any was taken to fit");
}

// The sizes of the groups that have any samples.
Shape BatchNormGroups(const JobSpec& spec, const Strategy& strategy) {
  Shape groups = NestedShares(KindsToPrepare(spec)[0].batch, strategy.BatchNormGroups(spec.sync_batch_norm));
  std::erase(groups, 0);
  return groups;
}

absl::StatusOr<std::string> BatchNormNotice(const JobSpec& spec, const Strategy& chosen) {
  const Shape groups = BatchNormGroups(spec, chosen);
  const Shape plain = BatchNormGroups(spec, {.data = chosen.ranks()});
  if (groups == plain || chosen.fixed_shares) return "";
  ASSIGN_OR_RETURN(const Graph forward, Recorder::Record(spec, KindsToPrepare(spec)[0], chosen));
  if (std::ranges::count(forward.nodes, &ops::kBatchMoments, &Node::op) == 0) return "";
  const auto describe = [](const Shape& sizes) {
    return absl::StrCat(sizes.size(), sizes.size() == 1 ? " group of " : " groups of up to ", sizes[0]);
  };
  return absl::StrCat(
      "this layout changes batch norm's groups, and so the results: it takes statistics over ",
      describe(groups), " samples, where plain data parallelism has ", describe(plain),
      "; set tensor, pipeline and micro_batches to 1 to keep those");
}

void AddIdleKeys(const JobSpec& spec, const Strategy& strategy, std::vector<std::string>& notices) {
  const std::string shard = absl::StrCat("shard: ", NameOf(strategy.shard), " does nothing here, since ");
  if (strategy.shard != Shard::kNone && strategy.data * (strategy.fixed_shares ? 1 : strategy.context) == 1) {
    notices.push_back(shard + "there is only one data-parallel rank");
  } else if (strategy.shard != Shard::kNone && strategy.shard != Shard::kParameters && !spec.trains()) {
    notices.push_back(shard + "the job does not train");
  }
  if (strategy.recompute && !spec.trains())
    notices.emplace_back("recompute does nothing here, since the job does not train");
  if (spec.parallel.gradient_traffic == GradientTraffic::kBf16 &&
      (strategy.data * strategy.context == 1 || !spec.trains())) {
    notices.push_back(
        absl::StrCat("gradient_traffic: bf16 does nothing here, since ",
                     spec.trains() ? "there is only one data-parallel rank" : "the job does not train"));
  }
}

// It may not, on other ranks, with other keys, or in less memory.
bool StillWorks(const Problem& problem, const Strategy& earlier) {
  // Keys that are now left out may have asked for what a search would not try.
  Parallel keys = problem.spec.parallel;
  keys.expert = keys.expert.value_or(earlier.expert);
  keys.context = keys.context.value_or(earlier.context);
  keys.interleave = keys.interleave.value_or(earlier.interleave);
  const absl::StatusOr<std::vector<Strategy>> layouts = AllLayouts(problem, keys);
  if (!layouts.ok() || std::ranges::count(*layouts, earlier) == 0) return false;
  const absl::StatusOr<Appraisal> appraisal = Appraise(problem, earlier, /*thorough=*/false);
  return appraisal.ok() && appraisal->fits();
}

absl::StatusOr<Choice> Choose(const Problem& problem, const std::string& rates_notice) {
  const JobSpec& spec = problem.spec;
  Choice choice{.notices = {rates_notice, PrecisionNotice(spec.precision, problem.target)}};
  ASSIGN_OR_RETURN(choice.strategy, GivenLayout(problem));
  if (spec.parallel.automatic && spec.earlier_choice && StillWorks(problem, *spec.earlier_choice)) {
    choice.strategy = *spec.earlier_choice;
    choice.notices.push_back(absl::StrCat("auto keeps the checkpoint's layout, ", ToString(choice.strategy)));
  } else if (spec.parallel.automatic) {
    ASSIGN_OR_RETURN(choice.ranking, Search(problem, spec.parallel));
    if (!choice.ranking.entries.front().fits.ok()) return NothingFits(problem, choice.ranking);
    choice.strategy = choice.ranking.entries.front().strategy;
    choice.notices.push_back(DescribeSearch(problem, choice.ranking));
    ASSIGN_OR_RETURN(choice.notices.emplace_back(), BatchNormNotice(spec, choice.strategy));
  }
  AddIdleKeys(spec, choice.strategy, choice.notices);
  std::erase(choice.notices, "");
  return choice;
}

// ---- Among the ranks, which run one program on one kind of machine, so plain bytes will do.

template <typename T>
std::string Pack(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Takes it from the front of `message`.
template <typename T>
absl::Status Unpack(std::string_view& message, T& value) {
  if (message.size() < sizeof value) return Invalid("all ranks must run one job, but they are out of step");
  message.copy(reinterpret_cast<char*>(&value), sizeof value);
  message.remove_prefix(sizeof value);
  return absl::OkStatus();
}

// Rank 0 decides for all, so it must know of any that asks for something else, and of the tightest memory.
absl::StatusOr<int64_t> LeastAvailable(const Parallel& keys, Peers& peers, int64_t available_bytes) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   peers.AllGather(Pack(available_bytes) + DescribeKeys(keys)));
  std::string_view first_keys;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    std::string_view message = all[rank];
    int64_t bytes = 0;
    RETURN_IF_ERROR(Unpack(message, bytes));
    available_bytes = std::min(available_bytes, bytes);
    if (rank == 0) first_keys = message;
    if (message != first_keys) {
      return Invalid("all ranks must run one job, but rank 0 has the parallel keys ", first_keys,
                     " and rank ", rank, " has ", message);
    }
  }
  return available_bytes;
}

absl::StatusOr<Decision> DecideAlone(const JobSpec& spec, const Target& target, const Cluster& cluster,
                                     int64_t available_bytes) {
  KnownRates known = RatesFor(spec, target, RanksSharingCores(cluster));
  known.rates.ranks_per_host = RanksPerHost(*StateOf(cluster).peers);
  const Problem problem{spec, target, known.rates, cluster.size(), available_bytes};
  const bool rates_matter = cluster.size() > 1 || spec.parallel.automatic;
  ASSIGN_OR_RETURN(Choice choice, Choose(problem, rates_matter ? known.notice : ""));
  // Each rank checks its own memory as it compiles. Only a job with a limit pays for a refusal with advice.
  if (spec.memory_limit && !spec.parallel.automatic) {
    ASSIGN_OR_RETURN(const Appraisal appraisal, Appraise(problem, choice.strategy, /*thorough=*/false));
    if (!appraisal.fits()) return DoesNotFit(problem, appraisal);
  }
  return Decision{choice.strategy, known.rates, std::move(choice.notices)};
}

}  // namespace

absl::StatusOr<Decision> Decide(const JobSpec& spec, const Target& target, const Cluster& cluster,
                                int64_t available_bytes) {
  Peers& peers = *StateOf(cluster).peers;
  ASSIGN_OR_RETURN(available_bytes, LeastAvailable(spec.parallel, peers, available_bytes));
  const absl::StatusOr<Decision> own =
      cluster.rank() == 0 ? DecideAlone(spec, target, cluster, available_bytes) : Decision();
  RETURN_IF_ERROR(cluster.Agree(own.status()));
  ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      peers.AllGather(Pack(own->strategy) + Pack(own->rates) + absl::StrJoin(own->notices, "\n")));
  Decision decision;
  std::string_view message = all[0];
  RETURN_IF_ERROR(Unpack(message, decision.strategy));
  RETURN_IF_ERROR(Unpack(message, decision.rates));
  decision.notices = absl::StrSplit(message, '\n', absl::SkipEmpty());
  return decision;
}

absl::StatusOr<DetailedPlan> PlanInDetail(const JobSpec& spec, int ranks, bool keep_plans) {
  if (ranks < 1 || ranks > kMaxRanks)
    return Invalid("the number of ranks is ", ranks, ", but must be from 1 to ", kMaxRanks);
  RETURN_IF_ERROR(CheckSpec(spec));
  ASSIGN_OR_RETURN(const std::unique_ptr<Target> target, TargetFor(spec, ranks));
  const KnownRates known = RatesFor(spec, *target, ranks);
  const Problem problem{spec, *target, known.rates, ranks};
  ASSIGN_OR_RETURN(const Choice choice, Choose(problem, known.notice));
  ASSIGN_OR_RETURN(Appraisal appraisal, Appraise(problem, choice.strategy, /*thorough=*/true, keep_plans));
  if (!appraisal.fits()) return DoesNotFit(problem, appraisal);

  const MemoryNeed& memory = appraisal.largest().memory;
  const PlanCost& cost = appraisal.largest().cost;
  PlanSummary summary{.device = target->properties().name,
                      .peak_bytes = memory.total(),
                      .variable_bytes = memory.variables,
                      .optimizer_bytes = memory.optimizer,
                      .arena_bytes = memory.arena,
                      .gathered_bytes = memory.gathered,
                      .actors = cost.actors,
                      .kernels = cost.kernels,
                      .collectives = cost.collectives,
                      .sent_bytes = static_cast<int64_t>(
                          std::accumulate(cost.sent_bytes.begin(), cost.sent_bytes.end(), 0.0)),
                      .bubble = appraisal.time.bubble,
                      .predicted_step_ms = 1e3 * appraisal.time.seconds,
                      .parallel = ParallelOf(choice.strategy),
                      .explanation = Explain(appraisal, choice.ranking, known.rates),
                      .listing = std::move(appraisal.listing)};
  summary.parallel.gradient_traffic = spec.parallel.gradient_traffic;
  for (const std::string& notice : choice.notices) absl::StrAppend(&summary.explanation, notice, "\n");
  return DetailedPlan{std::move(summary), std::move(appraisal), known.rates};
}

}  // namespace sluice
