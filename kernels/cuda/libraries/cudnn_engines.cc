#include "kernels/cuda/libraries/cudnn_engines.h"

#include <algorithm>
#include <map>

#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/disk_cache.h"
#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

// Engine configurations, the likely fastest first.
absl::StatusOr<std::vector<Descriptor>> Suggestions(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  ASSIGN_OR_RETURN(const Descriptor heuristics,
                   Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                       .Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                       .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
                       .Finalize());
  ASSIGN_OR_RETURN(const int64_t count,
                   heuristics.Count(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR));
  return heuristics.GetChildren(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
}

struct Engine {
  Descriptor configuration;
  std::string name;  // With all its settings.
  std::vector<cudnnBackendNumericalNote_t> notes;
  bool compiles = false;  // Its kernel, for each plan.

  bool Has(cudnnBackendNumericalNote_t note) const { return std::ranges::count(notes, note) > 0; }
};

absl::StatusOr<Engine> EngineOf(const Descriptor& configuration) {
  ASSIGN_OR_RETURN(const auto engines, configuration.GetChildren(CUDNN_ATTR_ENGINECFG_ENGINE,
                                                                 CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1));
  if (engines.empty()) return Failed("cuDNN suggests a configuration with no engine");
  ASSIGN_OR_RETURN(const auto number,
                   engines[0].Get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1));
  Engine engine{configuration, absl::StrCat("engine ", number.at(0))};
  ASSIGN_OR_RETURN(engine.notes, engines[0].Get<cudnnBackendNumericalNote_t>(
                                     CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                     CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
  ASSIGN_OR_RETURN(const auto behaviour, engines[0].Get<cudnnBackendBehaviorNote_t>(
                                             CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                             CUDNN_BEHAVIOR_NOTE_TYPE_COUNT));
  engine.compiles = std::ranges::count(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
  ASSIGN_OR_RETURN(const auto knobs,
                   configuration.GetChildren(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                             CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS));
  std::map<cudnnBackendKnobType_t, int64_t> settings;
  for (const Descriptor& knob : knobs) {
    ASSIGN_OR_RETURN(const auto type, knob.Get<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE,
                                                                       CUDNN_TYPE_KNOB_TYPE, 1));
    ASSIGN_OR_RETURN(const auto value,
                     knob.Get<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1));
    settings[type.at(0)] = value.at(0);
  }
  for (const auto& [type, value] : settings) absl::StrAppend(&engine.name, " k", type, "=", value);
  if (engine.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) engine.name += " on tensor cores";
  return engine;
}

// Empty if it will do.
std::string_view ObjectionTo(const Engine& engine, const BoundGraph& bound) {
  if (bound.true_f32 && engine.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) return "it rounds f32 to TF32";
  if (engine.Has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)) return "it narrows its inputs";
  if (engine.Has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)) return "it adds in less than f32";
  if (!bound.may_vary && engine.Has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)) return "it is not deterministic";
  return "";
}

absl::Status Execute(const Descriptor& plan, const BoundGraph& bound, CudaStream& stream,
                     const KernelArgs& args) {
  const std::vector<TensorBinding>& bindings = bound.bindings;
  std::vector<const void*> addresses(bindings.size());
  std::vector<int64_t> ids(bindings.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    addresses[i] = bindings[i].place ? AddressOf<float>(bindings[i].place, args) : &bindings[i].constant;
    ids[i] = bindings[i].id;
  }
  ASSIGN_OR_RETURN(const Descriptor pack,
                   Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                       .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                                 std::ssize(addresses), static_cast<const void*>(addresses.data()))
                       .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
                       .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                            static_cast<char*>(args.workspace) + bound.kept_bytes)
                       .Finalize());
  return Check(cudnnBackendExecute(stream.cudnn().get(), plan.get(), pack.get()), "cudnnBackendExecute");
}

absl::StatusOr<std::vector<char>> Serialized(const Descriptor& plan) {
  ASSIGN_OR_RETURN(const int64_t size,
                   plan.Count(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR));
  return plan.Get<char>(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, size);
}

// Compiling takes a second or so, and a model has dozens of such plans, so they are cached.
absl::StatusOr<Descriptor> PlanOf(const Preparation& preparation, const Descriptor& graph,
                                  const Engine& engine) {
  constexpr std::string_view kCacheKind = "cudnn-plans";
  const auto new_plan = [&] {
    return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, preparation.stream.cudnn().get());
  };
  const auto build = [&] {
    return new_plan().Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine.configuration).Finalize();
  };
  if (!engine.compiles || !Enabled(Optimization::kKernelCache)) return build();

  const std::string key =
      absl::StrCat(CudnnName(), "\n", preparation.gpu, "\n", engine.name, "\n", graph.recipe());
  if (const std::optional<std::string> json = disk_cache::Load(kCacheKind, key)) {
    absl::StatusOr<Descriptor> plan = new_plan()
                                          .SetArray(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION,
                                                    CUDNN_TYPE_CHAR, std::ssize(*json), json->data())
                                          .Finalize();
    if (plan.ok()) return plan;
    LogChoice(preparation.spec, absl::StrCat("cannot load ", engine.name, ": ", plan.status().message()));
  }
  ASSIGN_OR_RETURN(Descriptor plan, build());
  LogChoice(preparation.spec, "has compiled " + engine.name);
  if (const auto json = Serialized(plan); json.ok())
    disk_cache::Store(kCacheKind, key, {json->data(), json->size()});
  return plan;
}

absl::StatusOr<Launcher> Prepare(const Preparation& preparation, const BoundGraph& bound,
                                 const Engine& engine) {
  ASSIGN_OR_RETURN(const Descriptor plan, PlanOf(preparation, bound.graph, engine));
  ASSIGN_OR_RETURN(const auto workspace,
                   plan.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1));
  const int64_t needed = workspace.at(0);
  const int64_t room = preparation.workspace_bytes - bound.kept_bytes;
  if (needed > room)
    return Failed("it needs ", FormatBytes(needed), " of workspace, and has ", FormatBytes(room));
  return [=](CudaStream& stream, const KernelArgs& args) { return Execute(plan, bound, stream, args); };
}

}  // namespace

std::string CudnnName() { return absl::StrCat("cuDNN ", cudnnGetVersion()); }

absl::StatusOr<std::vector<Candidate>> EnginesFor(const Preparation& preparation, const BoundGraph& bound) {
  std::vector<Candidate> candidates;
  absl::Status first_refusal;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    const absl::StatusOr<std::vector<Descriptor>> configurations = Suggestions(bound.graph, mode);
    first_refusal.Update(configurations.status());
    for (const Descriptor& configuration : configurations.value_or(std::vector<Descriptor>())) {
      ASSIGN_OR_RETURN(const Engine engine, EngineOf(configuration));
      if (const std::string_view objection = ObjectionTo(engine, bound); !objection.empty()) {
        LogChoice(preparation.spec, absl::StrCat("refuses ", engine.name, ": ", objection));
        continue;
      }
      candidates.push_back({engine.name, [=] { return Prepare(preparation, bound, engine); }});
    }
  }
  if (!candidates.empty()) return candidates;
  return first_refusal.ok() ? Failed("cuDNN suggests no engine that is exact and deterministic")
                            : first_refusal;
}

}  // namespace sluice::cuda
