#include "scheduler/compiler.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "scheduler/checker.h"
#include "scheduler/passes.h"
#include "scheduler/plan_passes.h"
#include "scheduler/precision.h"
#include "scheduler/report.h"

namespace sluice {
namespace {

// A plan is right without these, only slower or larger.
constexpr std::string_view kOptionalPasses[] = {"simplify", "patterns", "fold",  "fusion",
                                                "order",    "buckets",  "memory"};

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

}  // namespace

absl::StatusOr<Graph> CompileGlobal(Graph graph, const CompileOptions& options) {
  RETURN_IF_ERROR(graph.status());
  for (const std::string& name : options.disabled_passes) {
    if (std::ranges::count(kOptionalPasses, name) > 0) continue;
    return Invalid("no pass \"", name, "\" can be disabled; those that can are ",
                   absl::StrJoin(kOptionalPasses, ", "));
  }
  std::vector<Pass> passes{{"simplify", Simplify},
                           {"patterns", RecognizePatterns},
                           {"precision", [&](Graph& g) { LowerPrecision(g, options); }}};
  std::vector<ParameterGradient> gradients;
  if (options.training) {
    const Training& training = *options.training;
    passes.push_back({"autodiff", [&](Graph& g) { gradients = Autodiff(g, training, options.precision); }});
    passes.push_back(
        {"optimizer", [&](Graph& g) { AddOptimizer(g, training, options.precision, gradients); }});
    passes.push_back({"simplify", Simplify});
  }
  // Not optional: a collective whose result nothing reads would never be waited for.
  passes.push_back({"dead_code", RemoveDeadCode});
  passes.push_back({"mark_updates", MarkUpdates});
  passes.push_back({"fold", [](Graph& g) {
                      Fold(g);
                      FoldScales(g);
                    }});
  // A layer that is applied many times needs only one copy of its scaled weights.
  passes.push_back({"simplify", Simplify});
  passes.push_back({"placement", [&](Graph& g) { Place(g, options.strategy.mesh()); }});
  RETURN_IF_ERROR(RunPasses(graph, options, passes));
  return graph;
}

absl::StatusOr<Plan> CompileRank(Graph graph, const CompileOptions& options, int rank,
                                 VariableLayouts& variable_layouts) {
  const std::vector<Shape> whole_shapes = ShapesOf(graph);
  RETURN_IF_ERROR(RunPasses(
      graph, options,
      {{"partition", [&](Graph& g) { Partition(g, options.strategy.mesh(), rank); }},
       {"layout", [&](Graph& g) { AssignLayouts(g, *options.target, variable_layouts, whole_shapes); }},
       {"fold",
        [&](Graph& g) {
          Fold(g);  // Again, for the layout changes of constants.
          PackWeights(g, *options.target);
        }},
       {"fusion",
        [&](Graph& g) {
          AbsorbEpilogues(g, *options.target);
          Fuse(g);
        }},
       {"copies", InsertCopies},
       {"order", Order},
       {"buckets", Bucket}}));
  Plan plan = MakeTasks(graph, *options.target, rank);
  for (const Mesh mesh = options.strategy.mesh(); const Mesh::Axis& axis : mesh.axes())
    plan.add_mesh(axis.size);
  PlanMemory(plan, !options.disabled_passes.contains("memory"));
  if (options.dump) RETURN_IF_ERROR(options.dump("plan", ToString(plan)));
  RETURN_IF_ERROR(CheckPlan(plan));
  return plan;
}

}  // namespace sluice
