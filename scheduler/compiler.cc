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

// A plan is right without these, only slower or larger.
constexpr std::string_view kOptionalPasses[] = {"simplify", "patterns", "fold",   "fusion", "prefetch",
                                                "order",    "buckets",  "groups", "memory"};

struct Pass {
  std::string_view name;
  std::function<void(Graph&)> run;
};

absl::Status RunPasses(Graph& graph, const CompileOptions& options, const std::vector<Pass>& passes) {
  for (const Pass& pass : passes) {
    if (options.disabled_passes.contains(pass.name)) continue;
    pass.run(graph);
    RETURN_IF_ERROR(graph.status());
    if (options.dump) RETURN_IF_ERROR(options.dump(pass.name, ToString(graph)));
    RETURN_IF_ERROR(Annotate(absl::StrCat("the pass \"", pass.name, "\" broke the graph"), Verify(graph)));
  }
  return absl::OkStatus();
}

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

std::vector<Pass> TrainingPasses(const CompileOptions& options, std::vector<ParameterGradient>& gradients) {
  if (!options.training) return {};
  const Training& training = *options.training;
  return {{"autodiff",
           [&](Graph& g) {
             LinkGivenGradients(g);
             gradients = Autodiff(g, training, options.precision);
             ShardGradients(g, options.strategy, gradients);
           }},
          {"optimizer",
           [&](Graph& g) {
             AddOptimizer(g, training, options.precision, gradients);
             UnmarkOps(g);
           }},
          {"patterns", RecognizeGradientPatterns},
          {"simplify", Simplify}};
}

}  // namespace

absl::StatusOr<Graph> CompileGlobal(Graph graph, const CompileOptions& options, VariableHomes& homes) {
  RETURN_IF_ERROR(graph.status());
  for (const std::string& name : options.disabled_passes) {
    if (std::ranges::count(kOptionalPasses, name) > 0) continue;
    return Invalid("no pass \"", name, "\" can be disabled; those that can are ",
                   absl::StrJoin(kOptionalPasses, ", "));
  }
  const Strategy& strategy = options.strategy;
  MoveHome(graph, homes);
  RETURN_IF_ERROR(RunPasses(graph, options,
                            {{"simplify", Simplify},
                             {"patterns", RecognizePatterns},
                             {"precision", [&](Graph& g) { LowerPrecision(g, options); }},
                             {"stages", [&](Graph& g) { AssignStages(g, options, homes); }},
                             {"tensor_search", [&](Graph& g) { SearchTensorAxis(g, options, homes); }},
                             {"zero", [&](Graph& g) { ShardParameters(g, strategy, homes); }}}));
  std::vector<ParameterGradient> gradients;
  RETURN_IF_ERROR(RunPasses(graph, options, TrainingPasses(options, gradients)));
  MoveHome(graph, homes);  // Again, for the optimizer's state.
  RETURN_IF_ERROR(
      RunPasses(graph, options,
                {// Not optional: a collective whose result nothing reads would never be waited for.
                 {"dead_code", RemoveDeadCode},
                 {"mark_updates", MarkUpdates},
                 {"fold",
                  [](Graph& g) {
                    Fold(g);
                    FoldScales(g);
                  }},
                 // A layer that is applied many times needs only one copy of its scaled weights.
                 {"simplify", Simplify},
                 {"transfers", [&](Graph& g) { InsertTransfers(g, strategy.pipeline); }},
                 {"recompute", [&](Graph& g) { Recompute(g, strategy.recompute && options.training); }},
                 {"placement", [&](Graph& g) {
                    Place(g, strategy.mesh());
                    MarkRepeatable(g, options);
                  }}}));
  for (const Variable& variable : graph.variables)
    homes[variable.name] = {graph.info(variable.value).sharding, variable.stage};
  return graph;
}

absl::StatusOr<Plan> CompileRank(Graph graph, const CompileOptions& options, int rank,
                                 VariableLayouts& variable_layouts) {
  const Mesh mesh = options.strategy.mesh();
  std::vector<Shape> whole_shapes;
  RETURN_IF_ERROR(RunPasses(
      graph, options,
      {{"partition", [&](Graph& g) { whole_shapes = Partition(g, mesh, rank, options.gradient_traffic); }},
       {"layout", [&](Graph& g) { AssignLayouts(g, *options.target, variable_layouts, whole_shapes); }},
       {"fold",
        [&](Graph& g) {
          Fold(g);  // Again, for the layout changes of constants.
          PackWeights(g, *options.target);
        }},
       {"fusion",
        [&](Graph& g) {
          AbsorbEpilogues(g, *options.target);
          AbsorbBiasGradients(g, *options.target);
          AlignProducts(g, *options.target);
          AbsorbNeighbours(g, *options.target);
          Fuse(g);
        }},
       {"prefetch", Prefetch},
       {"copies", InsertCopies},
       {"order", Order},
       {"buckets", Bucket},
       {"groups", [&](Graph& g) { GroupElementwise(g, *options.target); }}}));
  Plan plan = MakeTasks(graph, *options.target, mesh, rank);
  PlanMemory(plan, !options.disabled_passes.contains("memory"));
  if (options.dump) RETURN_IF_ERROR(options.dump("plan", ToString(plan)));
  RETURN_IF_ERROR(CheckPlan(plan));
  return plan;
}

}  // namespace sluice
