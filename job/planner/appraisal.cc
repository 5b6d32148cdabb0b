#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <utility>

#include "core/base/status.h"
#include "job/planner/search.h"
#include "kernels/cpu/device.h"
#include "scheduler/check/conversation.h"

namespace sluice {
namespace {

constexpr int64_t kListedLines = 1000;
// Each holds a plan and its graphs.
constexpr int kMostThreads = 4;
// Beyond so many unrolled nodes, only the first and the last stage are checked along the other axes.
constexpr int64_t kNodesToCheckFully = 20'000;

struct CompiledRank {
  Appraisal::Stage stage;
  std::vector<Conversation> conversations;  // One for each kind of step.
  std::string listing;
};

// The first ranks of the stages come first.
std::vector<int> RanksToCompile(const Strategy& strategy, bool thorough, int64_t nodes) {
  std::vector<int> ranks;
  ranks.reserve(strategy.pipeline);
  for (int stage = 0; stage < strategy.pipeline; ++stage)
    ranks.push_back(stage * strategy.data * strategy.tensor);
  if (!thorough) return ranks;
  const Mesh mesh = strategy.mesh();
  const bool all = nodes * strategy.micro_batches <= kNodesToCheckFully;
  for (int stage = 0; stage < strategy.pipeline; ++stage) {
    if (!all && stage != 0 && stage != strategy.pipeline - 1) continue;
    for (const size_t axis : {kDataAxis, kTensorAxis}) {
      if (mesh.size(axis) > 1) ranks.push_back(mesh.Neighbour(ranks[stage], axis, mesh.size(axis) - 1));
    }
  }
  return ranks;
}

absl::StatusOr<CompiledRank> CompileOneRank(const Problem& problem, JobCompiler compiler,
                                            const std::vector<Graph>& globals, bool listed, bool kept,
                                            bool thorough) {
  CompiledRank rank;
  for (size_t i = 0; const StepKind& kind : KindsToPrepare(problem.spec)) {
    ASSIGN_OR_RETURN(CompiledStep step, compiler.CompileRankStep(kind, globals[i]));
    rank.conversations.push_back(ConversationOf(step.plan));
    if (i++ > 0) continue;
    rank.stage.cost = EstimateCost(step.plan, problem.rates);
    if (listed) rank.listing = ToString(step.plan, kListedLines);
    if (kept) rank.stage.plan = std::move(step.plan);
  }
  RETURN_IF_ERROR(compiler.CompileInitialization().status());
  rank.stage.memory = compiler.memory();
  rank.stage.fits = compiler.CheckMemory(problem.available_bytes);
  // A search compares what layouts need, and a job can do without this.
  if (thorough && problem.spec.saves_checkpoints)
    rank.stage.memory.saving += compiler.RoomForCopy(problem.available_bytes).value_or(0);
  return rank;
}

void ForEachInParallel(size_t count, const std::function<void(size_t)>& body) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < count; index = next++) body(index);
  };
  std::vector<std::future<void>> helpers(std::min<size_t>(std::min(AvailableCores(), kMostThreads), count) -
                                         1);
  for (std::future<void>& helper : helpers) helper = std::async(std::launch::async, work);
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

// By the scopes of the first and the last kernel of the forward pass.
std::string LayersOn(const Graph& graph, int stage) {
  std::string first;
  std::string last;
  for (const Node& node : graph.nodes) {
    const Origin& origin = node.origin;
    if (origin.stage != stage || origin.role != Role::kForward || origin.rate != Rate::kStep ||
        node.op->kind != OpKind::kKernel || origin.scope.empty()) {
      continue;
    }
    last = origin.scope;
    if (first.empty()) first = last;
  }
  return first == last ? first : absl::StrCat(first, " to ", last);
}

}  // namespace

const Appraisal::Stage& Appraisal::largest() const {
  return *std::ranges::max_element(stages, {}, [](const Stage& stage) { return stage.memory.total(); });
}

absl::StatusOr<Appraisal> Appraise(const Problem& problem, const Strategy& strategy, bool thorough,
                                   bool keep_plans) {
  JobSpec spec = problem.spec;
  if (!thorough) spec.dump_folder.clear();
  JobCompiler compiler(spec, problem.target, problem.rates, strategy, 0);
  std::vector<Graph> globals;
  for (const StepKind& kind : KindsToPrepare(spec)) {
    ASSIGN_OR_RETURN(globals.emplace_back(), compiler.CompileGlobalStep(kind));
  }
  const std::vector<int> ranks = RanksToCompile(strategy, thorough, std::ssize(globals[0].nodes));
  std::vector<absl::StatusOr<CompiledRank>> compiled(ranks.size());
  ForEachInParallel(ranks.size(), [&](size_t i) {
    compiled[i] = CompileOneRank(problem, compiler.ForRank(ranks[i]), globals, thorough && i == 0,
                                 keep_plans && std::cmp_less(i, strategy.pipeline), thorough);
  });
  for (const absl::StatusOr<CompiledRank>& rank : compiled) RETURN_IF_ERROR(rank.status());
  for (size_t kind = 0; kind < globals.size(); ++kind) {
    std::vector<Conversation> conversations;
    conversations.reserve(compiled.size());
    for (absl::StatusOr<CompiledRank>& rank : compiled)
      conversations.push_back(std::move(rank->conversations[kind]));
    RETURN_IF_ERROR(CheckConversations(conversations));
  }

  Appraisal appraisal{.strategy = strategy, .listing = std::move(compiled[0]->listing)};
  std::vector<PlanCost> costs;
  for (int stage = 0; stage < strategy.pipeline; ++stage) {
    appraisal.stages.push_back(std::move(compiled[stage]->stage));
    appraisal.stages.back().layers = LayersOn(globals[0], stage);
    costs.push_back(appraisal.stages.back().cost);
  }
  appraisal.time = SimulateStep(costs);
  return appraisal;
}

}  // namespace sluice
