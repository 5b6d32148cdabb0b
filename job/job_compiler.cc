#include "job/job_compiler.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "core/hash.h"
#include "core/ops/build.h"
#include "core/status.h"
#include "job/files/file_system.h"
#include "job/recorder.h"
#include "scheduler/compiler.h"

namespace sluice {
namespace {

constexpr int kMaxThreads = 4096;

std::string_view BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

// Without the nodes' origins, which quote paths that may differ between hosts.
uint64_t HashOf(Graph graph) {
  for (Node& node : graph.nodes) node.origin.location.clear();
  uint64_t hash = StableHash(ToString(graph));
  for (const auto& [value, tensor] : graph.constants) hash = StableHash(BytesOf(tensor), hash);
  for (const Variable& variable : graph.variables) {
    const Initializer& initializer = variable.initializer;
    hash = StableHash(
        absl::StrCat(static_cast<int>(initializer.kind), " ", initializer.offset, " ", initializer.scale),
        hash);
    // StableHash would take a second for every GiB of weights.
    hash ^= std::hash<std::string_view>()(BytesOf(initializer.values));
  }
  return hash;
}

absl::Status CheckBatchAxis(const std::vector<InputSpec>& inputs) {
  for (const InputSpec& input : inputs) {
    if (input.shape.empty())
      return Invalid("the input \"", input.name, "\" is a scalar, but its axis 0 must be the batch");
    if (input.shape[0] != inputs[0].shape[0]) {
      return Invalid("the inputs \"", inputs[0].name, "\" ", ToString(inputs[0].shape), " and \"", input.name,
                     "\" ", ToString(input.shape), " must have one batch size on axis 0");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSettings(const JobSpec& spec) {
  if (!spec.model) return Invalid("the job has no model function");
  std::set<std::string> names;
  for (const InputSpec& input : spec.inputs) {
    if (!names.insert(input.name).second) return Invalid("the input \"", input.name, "\" is declared twice");
  }
  if (!spec.trains() && (spec.training.max_gradient_norm || !spec.training.frozen.empty())) {
    return Invalid("the job clips gradients or freezes parameters, but has no loss to minimise");
  }
  if (const int threads = spec.threads.value_or(1); threads < 1 || threads > kMaxThreads) {
    return Invalid("threads is ", threads, ", but must be from 1 to ", kMaxThreads);
  }
  if (const double seconds = spec.timeout_seconds.value_or(1); !(seconds > 0)) {
    return Invalid("the timeout is ", seconds, " s, but must be above 0");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSpec(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckSettings(spec));
  return CheckBatchAxis(spec.inputs);
}

absl::Status CheckPredictorSpec(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckSettings(spec));
  const std::pair<bool, std::string_view> for_programs[] = {
      {spec.trains(), "Minimize"},
      {!spec.prepared.empty(), "Prepare"},
      {spec.sync_batch_norm, "SyncBatchNorm"},
      {spec.parallel != Parallel(), "Parallelize"},
      {spec.trace, "Trace"},
      {std::ranges::any_of(spec.inputs, [](const InputSpec& input) { return input.synthetic.has_value(); }),
       "SyntheticInput"}};
  for (const auto& [used, name] : for_programs) {
    if (used) return Invalid("a predictor has no use for ", name, "; leave it out, or call Compile");
  }
  return absl::OkStatus();
}

std::vector<StepKind> KindsToPrepare(const JobSpec& spec) {
  std::vector<StepKind> kinds{{spec.trains() ? Mode::kTrain : Mode::kEvaluate, spec.batch()}};
  for (const StepKind kind : spec.prepared) {
    if (std::ranges::count(kinds, kind) == 0) kinds.push_back(kind);
  }
  return kinds;
}

JobCompiler::JobCompiler(const JobSpec& spec, const Target& target, const Rates& rates,
                         const Strategy& strategy, int rank)
    : spec_(&spec), target_(&target), rates_(rates), strategy_(strategy), rank_(rank) {}

CompileOptions JobCompiler::OptionsFor(const std::string& plan_name) const {
  CompileOptions options{.target = target_,
                         .rates = rates_,
                         .strategy = strategy_,
                         .precision = spec_->precision,
                         .disabled_passes = spec_->disabled_passes};
  if (spec_->dump_folder.empty() || rank_ != 0) return options;
  options.dump = [folder = spec_->dump_folder, plan_name, count = 0](std::string_view pass,
                                                                     const std::string& text) mutable {
    const absl::Status created = FileSystem::Local().CreateFolder(folder);
    if (!created.ok()) return Invalid(created.message());
    const std::string_view pieces[] = {text};
    return ReplaceFile(absl::StrFormat("%s/%s.%02d.%s.txt", folder, plan_name, count++, pass), pieces);
  };
  return options;
}

absl::Status JobCompiler::LearnVariables(const Graph& graph) {
  for (const Variable& variable : graph.variables) {
    const TensorType type = graph.type(variable.value);
    const auto [known, is_new] =
        variables_.try_emplace(variable.name, KnownVariable{type, variable.kind, variable.initializer});
    if (is_new) memory_.variables += RoundUp(type.bytes(), kBufferAlignment);
    if (known->second.type != type) {
      return Invalid("the model makes ", variable.name, " both ", ToString(known->second.type), " and ",
                     ToString(type), "; a weight must not depend on the mode or the batch size");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan> JobCompiler::Lower(Graph graph, const CompileOptions& options) {
  ASSIGN_OR_RETURN(Plan plan, CompileRank(std::move(graph), options, rank_, layouts_));
  for (const plan::Buffer& buffer : plan.buffers()) {
    if (buffer.space() != plan::Buffer::CONSTANT) continue;
    if (buffer.key() == kUnsharedKey || constant_keys_.insert(buffer.key()).second)
      memory_.constants += RoundUp(buffer.bytes(), kBufferAlignment);
  }
  memory_.arena = std::max(memory_.arena, plan.arena_bytes());
  return plan;
}

absl::StatusOr<CompiledStep> JobCompiler::CompileStep(StepKind kind) {
  const bool train = kind.mode == Mode::kTrain;
  if (train && !spec_->trains()) return Invalid("the job cannot train: it has no loss to minimise");
  if (kind.batch < 1) return Invalid("the batch size is ", kind.batch, ", but must be at least 1");
  CompileOptions options = OptionsFor(absl::StrCat(train ? "train" : "evaluate", "-", kind.batch));
  if (train) options.training = spec_->training;
  ASSIGN_OR_RETURN(Graph graph, Recorder::Record(*spec_, kind, strategy_));
  return CompileGraph(std::move(graph), options);
}

absl::StatusOr<CompiledStep> JobCompiler::CompilePrediction(Example& example) {
  ASSIGN_OR_RETURN(Graph graph, Recorder::Record(*spec_, example));
  for (const Variable& variable : graph.variables) {
    if (variable.updated != kNoValue)
      return Invalid("the model assigns to ", variable.name,
                     " in evaluation, but a predictor's weights are fixed");
  }
  return CompileGraph(std::move(graph), OptionsFor("predict"));
}

absl::StatusOr<CompiledStep> JobCompiler::CompileGraph(Graph graph, const CompileOptions& options) {
  ASSIGN_OR_RETURN(graph, CompileGlobal(std::move(graph), options));
  RETURN_IF_ERROR(LearnVariables(graph));

  CompiledStep step{.graph_hash = strategy_.ranks() > 1 ? HashOf(graph) : 0};
  for (const GraphInput& input : graph.inputs)
    step.inputs.push_back({input.name, graph.type(input.value), input.classes, input.indexed});
  for (const GraphOutput& output : graph.outputs)
    step.outputs.push_back({output.name, graph.type(output.value)});
  ASSIGN_OR_RETURN(step.plan, Lower(std::move(graph), options));
  return step;
}

absl::StatusOr<Initialization> JobCompiler::CompileInitialization() {
  Initialization initialization;
  Graph graph;
  for (auto& [name, known] : variables_) {
    if (std::exchange(known.initialized, true)) continue;
    if (known.initializer.kind == Initializer::Kind::kValues) {
      initialization.values[name] = known.initializer.values.Cast(known.type.dtype);
      continue;
    }
    graph.origin = {.scope = name};
    graph.AddVariable(name, known.type, known.kind, known.initializer);
    graph.variables.back().updated = ops::Initialize(graph, known.type, known.initializer, spec_->seed, name);
  }
  CompileOptions options = OptionsFor("initialize");
  // The plan runs once anyway, so there is no sense in keeping its values.
  options.disabled_passes.insert({"simplify", "fold"});
  ASSIGN_OR_RETURN(graph, CompileGlobal(std::move(graph), options));
  ASSIGN_OR_RETURN(initialization.plan, Lower(std::move(graph), options));
  return initialization;
}

void JobCompiler::ForgetPlans() {
  constant_keys_.clear();
  memory_ = {.variables = memory_.variables};
}

std::map<std::string, TensorType> JobCompiler::WeightTypes() const {
  std::map<std::string, TensorType> types;
  for (const auto& [name, variable] : variables_) {
    if (variable.kind != Variable::Kind::kOptimizer) types[name] = variable.type;
  }
  return types;
}

absl::Status JobCompiler::CheckMemory(std::optional<int64_t> available) const {
  const auto within = [&](std::optional<int64_t> limit, std::string_view what) {
    if (!limit || memory_.total() <= *limit) return absl::OkStatus();
    return Invalid("the plan needs ", FormatBytes(memory_.total()), " of memory on each rank (",
                   FormatBytes(memory_.variables), " for weights and optimizer state, ",
                   FormatBytes(memory_.total() - memory_.variables), " for activations and workspace), but ",
                   what, " ", FormatBytes(*limit),
                   memory_.variables > *limit ? "; use a smaller model" : "; use a smaller batch");
  };
  RETURN_IF_ERROR(within(spec_->memory_limit, "the memory limit is"));
  return within(available, "a rank's free memory is");
}

}  // namespace sluice
