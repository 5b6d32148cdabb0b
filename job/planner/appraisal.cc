#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <future>
#include <utility>

#include "core/base/status.h"
#include "job/planner/search.h"
#include "kernels/cpu/device.h"
#include "scheduler/check/conversation.h"
#include "scheduler/sharding/schedule.h"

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
    ranks.push_back(strategy.ranks() / strategy.pipeline * stage);
  if (!thorough) return ranks;
  const Mesh mesh = strategy.mesh();
  const bool all = nodes * strategy.micro_batches <= kNodesToCheckFully;
  for (int stage = 0; stage < strategy.pipeline; ++stage) {
    if (!all && stage != 0 && stage != strategy.pipeline - 1) continue;
    for (const size_t axis : {kDataAxis, kExpertAxis, kContextAxis, kTensorAxis}) {
      if (mesh.size(axis) > 1) ranks.push_back(mesh.Neighbour(ranks[stage], axis, mesh.size(axis) - 1));
    }
  }
  return ranks;
}

absl::StatusOr<CompiledRank> CompileOneRank(const Problem& problem, JobCompiler compiler,
                                            const std::vector<StepKind>& kinds,
                                            const std::vector<Graph>& globals, bool listed, bool kept,
                                            bool thorough) {
  CompiledRank rank;
  for (size_t i = 0; const StepKind& kind : kinds) {
    ASSIGN_OR_RETURN(CompiledStep step, compiler.CompileRankStep(kind, globals[i]));
    rank.conversations.push_back(ConversationOf(step.plan));
    if (i++ > 0) continue;
    for (const plan::Buffer& buffer : step.plan.buffers())
      rank.stage.slot_bytes +=
          IsSlot(buffer) && buffer.space() == plan::Buffer::ARENA ? Footprint(buffer) : 0;
    rank.stage.cost = EstimateCost(step.plan, problem.rates);
    if (thorough) rank.stage.without_tensor_cores = WithoutTensorCores(step.plan, problem.target);
    if (listed) rank.listing = ToString(step.plan, kListedLines);
    if (kept) rank.stage.plan = std::move(step.plan);
  }
  RETURN_IF_ERROR(compiler.CompileInitialization().status());
  rank.stage.memory = compiler.memory();
  if (thorough) rank.stage.copy_bytes = compiler.RoomForCopy(problem.available_bytes).value_or(0);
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

// A job's steps with their first few micro-batches, or with all, through the global passes.
struct Steps {
  JobCompiler compiler;
  std::vector<StepKind> kinds;
  std::vector<Graph> globals;
};

absl::StatusOr<Steps> CompileGlobally(const Problem& problem, Strategy strategy, int micro_batches) {
  const int all = std::exchange(strategy.micro_batches, micro_batches);
  Steps steps{problem.Compiler(strategy), KindsToPrepare(problem.spec)};
  for (StepKind& kind : steps.kinds) {
    if (micro_batches < all) kind.batch = CeilDiv(kind.batch, all) * micro_batches;
    ASSIGN_OR_RETURN(const EntrySpec* entry, problem.spec.FindEntry(kind.entry));
    for (const InputSpec& input : entry->inputs) {
      if (input.batched && kind.shapes.contains(input.name)) kind.shapes[input.name][0] = kind.batch;
    }
    ASSIGN_OR_RETURN(steps.globals.emplace_back(), steps.compiler.CompileGlobalStep(kind));
  }
  return steps;
}

// Whether the step keeps more the more micro-batches it has: it joins them, or one waits for a sum over the
// activations of all.
bool MixesMicroBatches(const Graph& graph) {
  std::vector<bool> from_weights(graph.value_count());
  std::vector<bool> from_all(graph.value_count());
  for (const Variable& variable : graph.variables)
    from_weights[variable.value] = variable.kind == Variable::Kind::kParameter;
  for (const Node& node : graph.nodes) {
    const auto reads = [&](const std::vector<bool>& kind) {
      return std::ranges::any_of(node.inputs, [&](ValueId input) { return kind[input]; });
    };
    const bool repeats = Repeats(graph, node);
    const auto is_split = [&](ValueId input) { return graph.info(input).sharding[kMicroAxis].split(); };
    if (repeats ? reads(from_all) : std::ranges::any_of(node.inputs, is_split)) return true;
    for (const ValueId output : node.outputs) {
      from_weights[output] = reads(from_weights);
      from_all[output] = reads(from_all) || (Accumulates(graph, node) && reads(from_weights));
    }
  }
  return false;
}

// A thorough appraisal has a listing, and with `far_ends` checks the ranks at those.
absl::StatusOr<Appraisal> AppraiseSteps(const Problem& problem, const Steps& steps, bool thorough,
                                        bool far_ends, bool keep_plans) {
  const auto& [compiler, kinds, globals] = steps;
  const Strategy& strategy = compiler.strategy();
  const std::vector<int> ranks = RanksToCompile(strategy, far_ends, std::ssize(globals[0].nodes));
  std::vector<absl::StatusOr<CompiledRank>> compiled(ranks.size());
  ForEachInParallel(ranks.size(), [&](size_t i) {
    compiled[i] =
        CompileOneRank(problem, steps.compiler.ForRank(ranks[i]), steps.kinds, steps.globals,
                       thorough && i == 0, keep_plans && std::cmp_less(i, strategy.pipeline), thorough);
  });
  for (const absl::StatusOr<CompiledRank>& rank : compiled) RETURN_IF_ERROR(rank.status());
  for (size_t kind = 0; kind < globals.size(); ++kind) {
    std::vector<Conversation> conversations;
    conversations.reserve(compiled.size());
    for (absl::StatusOr<CompiledRank>& rank : compiled)
      conversations.push_back(std::move(rank->conversations[kind]));
    RETURN_IF_ERROR(CheckConversations(conversations));
  }

  Appraisal appraisal{.strategy = strategy,
                      .listing = std::move(compiled[0]->listing),
                      .compiled_micro_batches = strategy.micro_batches};
  std::vector<PlanCost> costs;
  for (int stage = 0; stage < strategy.pipeline; ++stage) {
    appraisal.stages.push_back(std::move(compiled[stage]->stage));
    for (int chunk = stage; chunk < strategy.stages(); chunk += strategy.pipeline)
      absl::StrAppend(&appraisal.stages.back().layers, chunk == stage ? "" : ", ",
                      LayersOn(globals[0], chunk));
    costs.push_back(appraisal.stages.back().cost);
  }
  appraisal.time = SimulateStep(costs);
  return appraisal;
}

// Each further micro-batch adds to a stage what each after the first two did, and to the step that of the
// busiest stage.
void Extrapolate(Appraisal& steady, const Appraisal& two, int micro_batches) {
  const int compiled = std::exchange(steady.strategy.micro_batches, micro_batches);
  const double factor = (micro_batches - compiled) / (compiled - 2.0);
  const auto extend = [&]<typename T>(T& figure, T before) {
    figure += static_cast<T>(factor * static_cast<double>(figure - before));
  };
  double busiest = 0;
  const double waiting = steady.time.bubble * steady.time.seconds;
  for (size_t i = 0; i < steady.stages.size(); ++i) {
    Appraisal::Stage& stage = steady.stages[i];
    const Appraisal::Stage& before = two.stages[i];
    double alone = SecondsAlone(stage.cost);
    extend(alone, SecondsAlone(before.cost));
    busiest = std::max(busiest, alone);
    extend(stage.memory.arena, stage.memory.arena - stage.slot_bytes + before.slot_bytes);
    extend(stage.cost.actors, before.cost.actors);
    extend(stage.cost.kernels, before.cost.kernels);
    extend(stage.cost.collectives, before.cost.collectives);
    extend(stage.cost.moved_bytes, before.cost.moved_bytes);
    extend(stage.cost.kernel_seconds, before.cost.kernel_seconds);
    for (size_t axis = 0; axis < kMeshAxes; ++axis) {
      extend(stage.cost.link_seconds[axis], before.cost.link_seconds[axis]);
      extend(stage.cost.sent_bytes[axis], before.cost.sent_bytes[axis]);
    }
  }
  steady.time = {.seconds = busiest + waiting, .bubble = waiting / (busiest + waiting)};
}

absl::StatusOr<Appraisal> AppraiseLengths(const Problem& problem, const Strategy& strategy, bool thorough,
                                          bool keep_plans) {
  const int all = strategy.micro_batches;
  if (!keep_plans && problem.spec.dump_folder.empty() && IsLong(strategy, std::numeric_limits<int>::max())) {
    ASSIGN_OR_RETURN(const Steps steady, CompileGlobally(problem, strategy, SteadyMicroBatches(strategy)));
    if (IsLong(strategy, std::ssize(steady.globals[0].nodes)) &&
        std::ranges::none_of(steady.globals, MixesMicroBatches)) {
      auto shorter = std::async(std::launch::async, [&]() -> absl::StatusOr<Appraisal> {
        ASSIGN_OR_RETURN(const Steps two, CompileGlobally(problem, strategy, 2));
        return AppraiseSteps(problem, two, /*thorough=*/false, /*far_ends=*/thorough, /*keep_plans=*/false);
      });
      ASSIGN_OR_RETURN(Appraisal appraisal,
                       AppraiseSteps(problem, steady, thorough, /*far_ends=*/false, /*keep_plans=*/false));
      ASSIGN_OR_RETURN(const Appraisal two, shorter.get());
      Extrapolate(appraisal, two, all);
      return appraisal;
    }
  }
  ASSIGN_OR_RETURN(const Steps whole, CompileGlobally(problem, strategy, all));
  return AppraiseSteps(problem, whole, thorough, /*far_ends=*/thorough, keep_plans);
}

}  // namespace

const Appraisal::Stage& Appraisal::largest() const {
  return *std::ranges::max_element(stages, {}, [](const Stage& stage) { return stage.memory.total(); });
}

absl::StatusOr<Appraisal> Appraise(const Problem& problem, const Strategy& strategy, bool thorough,
                                   bool keep_plans) {
  JobSpec spec = problem.spec;
  if (!thorough) spec.dump_folder.clear();
  const Problem own{spec, problem.target, problem.rates, problem.ranks, problem.available_bytes};
  ASSIGN_OR_RETURN(Appraisal appraisal, AppraiseLengths(own, strategy, thorough, keep_plans));
  for (Appraisal::Stage& stage : appraisal.stages) {
    stage.fits = CheckMemory(stage.memory, spec, problem.available_bytes);
    // A search compares what layouts need, and a job can do without this.
    if (thorough && spec.saves_checkpoints) stage.memory.saving += stage.copy_bytes;
  }
  return appraisal;
}

}  // namespace sluice
