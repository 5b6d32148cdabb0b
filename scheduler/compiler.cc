#include "scheduler/compiler.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "scheduler/check/checker.h"
#include "scheduler/check/verify.h"
#include "scheduler/cost/report.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/lowering/plan_passes.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/precision.h"
#include "scheduler/sharding/passes.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

// What the passes work on, and what they hand each other.
struct Compilation {
  Graph graph;
  const CompileOptions& options;
  VariableHomes* homes = nullptr;      // For the global passes.
  VariableLayouts* layouts = nullptr;  // For a rank's, with its number.
  int rank = 0;
  std::vector<ParameterGradient> gradients;
  std::vector<Shape> whole_shapes;

  const Target& target() const { return *options.target; }
  const Strategy& strategy() const { return options.strategy; }
};

struct Pass {
  enum class Level : uint8_t { kGlobal, kTraining, kRank };

  // A plan is right without an optional one, only slower or larger.
  enum class Need : uint8_t { kRequired, kOptional };
  Level level;
  Need need;
  std::string_view name;
  void (*run)(Compilation&);
};

// A variable of the model that has no home yet starts whole.
void MoveHome(Graph& graph, const VariableHomes& homes) {
  for (Variable& variable : graph.variables) {
    Sharding& sharding = graph.info(variable.value).sharding;
    if (const auto home = homes.find(variable.name); home != homes.end()) {
      sharding = home->second.sharding;
      variable.stage = home->second.stage;
    } else if (variable.kind != Variable::Kind::kOptimizer) {
      sharding.resize(kMeshAxes);
    }
  }
}

using enum Pass::Level;
using enum Pass::Need;

// In their order. Those of the level kTraining are global too, and run only in a step that trains.
constexpr Pass kPasses[] = {
    {kGlobal, kRequired, "decompose", [](Compilation& c) { Decompose(c.graph, c.target()); }},
    {kGlobal, kOptional, "simplify", [](Compilation& c) { Simplify(c.graph); }},
    {kGlobal, kOptional, "patterns", [](Compilation& c) { RecognizePatterns(c.graph); }},
    {kGlobal, kOptional, "heads", [](Compilation& c) { RecognizeHeads(c.graph, c.options.precision); }},
    {kGlobal, kRequired, "precision", [](Compilation& c) { LowerPrecision(c.graph, c.options); }},
    {kGlobal, kRequired, "stages", [](Compilation& c) { AssignStages(c.graph, c.options, *c.homes); }},
    {kGlobal, kRequired, "context", [](Compilation& c) { DivideSequences(c.graph, c.strategy(), *c.homes); }},
    {kGlobal, kRequired, "tensor_search",
     [](Compilation& c) { SearchTensorAxis(c.graph, c.options, *c.homes); }},
    {kGlobal, kRequired, "zero", [](Compilation& c) { ShardParameters(c.graph, c.strategy(), *c.homes); }},
    {kTraining, kRequired, "autodiff",
     [](Compilation& c) {
       LinkGivenGradients(c.graph);
       c.gradients = Autodiff(c.graph, *c.options.training, c.options.precision);
       ShardGradients(c.graph, c.strategy(), c.gradients);
     }},
    {kTraining, kRequired, "optimizer",
     [](Compilation& c) {
       AddOptimizer(c.graph, *c.options.training, c.options.precision, c.gradients);
       UnmarkOps(c.graph);
     }},
    {kTraining, kOptional, "heads", [](Compilation& c) { MergeHeadsWithGradients(c.graph); }},
    {kTraining, kOptional, "patterns", [](Compilation& c) { RecognizeGradientPatterns(c.graph); }},
    {kTraining, kOptional, "simplify", [](Compilation& c) { Simplify(c.graph); }},
    // Not optional: a collective whose result nothing reads would never be waited for.
    {kGlobal, kRequired, "dead_code",
     [](Compilation& c) {
       MoveHome(c.graph, *c.homes);  // Again, for the optimizer's state.
       RemoveDeadCode(c.graph);
     }},
    {kTraining, kOptional, "sparse_updates", [](Compilation& c) { UpdateNamedRows(c.graph, c.options); }},
    {kGlobal, kRequired, "stored_weights", [](Compilation& c) { ReadWeightsAsStored(c.graph, c.target()); }},
    {kGlobal, kRequired, "mark_updates", [](Compilation& c) { MarkUpdates(c.graph); }},
    {kGlobal, kOptional, "fold",
     [](Compilation& c) {
       Fold(c.graph);
       FoldScales(c.graph);
     }},
    // A layer that is applied many times needs only one copy of its scaled weights.
    {kGlobal, kOptional, "simplify", [](Compilation& c) { Simplify(c.graph); }},
    {kGlobal, kRequired, "transfers",
     [](Compilation& c) { InsertTransfers(c.graph, c.strategy().pipeline); }},
    {kGlobal, kRequired, "recompute",
     [](Compilation& c) { Recompute(c.graph, c.strategy().recompute && c.options.training); }},
    {kGlobal, kRequired, "placement",
     [](Compilation& c) {
       Place(c.graph, c.strategy().mesh());
       MarkRepeatable(c.graph, c.options);
       AllowLocalDraws(c.graph, c.options);
     }},
    {kRank, kRequired, "partition",
     [](Compilation& c) {
       c.whole_shapes =
           Partition(c.graph, c.strategy().mesh(), c.rank, c.options.gradient_traffic, c.options.precision);
     }},
    {kRank, kRequired, "layout",
     [](Compilation& c) {
       AssignLayouts(c.graph, c.target(), *c.layouts, c.whole_shapes, c.strategy().fixed_shares);
     }},
    {kRank, kOptional, "fold",
     [](Compilation& c) {
       Fold(c.graph);  // Again, for the layout changes of constants.
       PackWeights(c.graph, c.target());
     }},
    {kRank, kOptional, "fusion",
     [](Compilation& c) {
       AbsorbEpilogues(c.graph, c.target());
       AbsorbBiasGradients(c.graph, c.target());
       AlignProducts(c.graph, c.target());
       AbsorbNeighbours(c.graph, c.target());
       Fuse(c.graph);
     }},
    {kRank, kOptional, "prefetch", [](Compilation& c) { Prefetch(c.graph); }},
    {kRank, kRequired, "copies", [](Compilation& c) { InsertCopies(c.graph); }},
    {kRank, kOptional, "order", [](Compilation& c) { Order(c.graph); }},
    {kRank, kOptional, "buckets", [](Compilation& c) { Bucket(c.graph); }},
    {kRank, kOptional, "groups", [](Compilation& c) { GroupElementwise(c.graph, c.target()); }},
    {kRank, kOptional, "chains", [](Compilation& c) { FormChains(c.graph, c.target()); }},
};

// It works on the plan, so it is not among the others.
constexpr std::string_view kMemoryPass = "memory";

absl::Status CheckDisabled(const CompileOptions& options) {
  std::vector<std::string_view> optional;
  for (const Pass& pass : kPasses) {
    if (pass.need == kOptional && std::ranges::count(optional, pass.name) == 0) optional.push_back(pass.name);
  }
  optional.push_back(kMemoryPass);
  for (const std::string& name : options.disabled_passes) {
    if (std::ranges::count(optional, name) == 0)
      return Invalid("no pass \"", name, "\" can be disabled; those that can are ",
                     absl::StrJoin(optional, ", "));
  }
  return absl::OkStatus();
}

// What they do to the order of a sum depends on the layout.
bool VariesWithLayout(std::string_view pass) {
  return pass == "sparse_updates" || pass == "fold" || pass == "groups" || pass == "chains";
}

absl::Status RunPasses(Compilation& compilation, Pass::Level level) {
  const CompileOptions& options = compilation.options;
  const Graph& graph = compilation.graph;
  for (const Pass& pass : kPasses) {
    const bool due = pass.level == kTraining ? level == kGlobal && options.training : pass.level == level;
    if (!due || options.disabled_passes.contains(pass.name)) continue;
    if (options.strategy.fixed_shares && VariesWithLayout(pass.name)) continue;
    pass.run(compilation);
    RETURN_IF_ERROR(graph.status());
    if (options.dump) RETURN_IF_ERROR(options.dump(pass.name, ToString(graph)));
    RETURN_IF_ERROR(Annotate(absl::StrCat("the pass \"", pass.name, "\" broke the graph"), Verify(graph)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> CompileGlobal(Graph graph, const CompileOptions& options, VariableHomes& homes) {
  RETURN_IF_ERROR(graph.status());
  RETURN_IF_ERROR(CheckDisabled(options));
  MoveHome(graph, homes);
  Compilation compilation{.graph = std::move(graph), .options = options, .homes = &homes};
  RETURN_IF_ERROR(RunPasses(compilation, kGlobal));
  for (const Variable& variable : compilation.graph.variables)
    homes[variable.name] = {compilation.graph.info(variable.value).sharding, variable.stage};
  return std::move(compilation.graph);
}

absl::StatusOr<Plan> CompileRank(Graph graph, const CompileOptions& options, int rank,
                                 VariableLayouts& variable_layouts) {
  Compilation compilation{
      .graph = std::move(graph), .options = options, .layouts = &variable_layouts, .rank = rank};
  RETURN_IF_ERROR(RunPasses(compilation, kRank));
  Plan plan = MakeTasks(compilation.graph, *options.target, options.strategy.mesh(), rank);
  PlanMemory(plan, !options.disabled_passes.contains(kMemoryPass));
  if (options.dump) RETURN_IF_ERROR(options.dump("plan", ToString(plan)));
  RETURN_IF_ERROR(CheckPlan(plan));
  return plan;
}

}  // namespace sluice
