#include "job/compile/job_compiler.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "core/backend/host_tensor.h"
#include "core/base/hash.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "job/io/file_system.h"
#include "job/record/index_checks.h"
#include "job/record/recorder.h"
#include "scheduler/compiler.h"

namespace sluice {
namespace {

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

// For a plan that only writes or reads variables.
CompileOptions ForOneRun(CompileOptions options) {
  options.strategy.micro_batches = 1;
  options.strategy.fixed_shares = false;
  // It runs once anyway, so there is no sense in keeping its values.
  options.disabled_passes.insert({"simplify", "patterns", "fold"});
  return options;
}

void MarkReadInputs(const Plan& plan, std::vector<Port>& inputs) {
  std::map<int, Port*> port_in_buffer;
  for (const plan::Actor& actor : plan.step().actors()) {
    const bool loads = actor.lane() == plan::LOADER || actor.lane() == plan::COPY_IN;
    for (const plan::Instruction& instruction : actor.instructions()) {
      if (loads) {
        for (int i = 0; i < instruction.outputs_size(); ++i)
          port_in_buffer[instruction.outputs(i).buffer()] = &inputs[i % inputs.size()];
        continue;
      }
      for (const plan::Operand& operand : instruction.inputs()) {
        if (port_in_buffer.contains(operand.buffer())) port_in_buffer[operand.buffer()]->read = true;
      }
    }
  }
}

}  // namespace

JobCompiler::JobCompiler(const JobSpec& spec, const Target& target, const Rates& rates,
                         const Strategy& strategy, int rank)
    : spec_(&spec), target_(&target), rates_(rates), strategy_(strategy), rank_(rank) {}

CompileOptions JobCompiler::OptionsFor(const std::string& plan_name) const {
  CompileOptions options{
      .target = target_, .rates = rates_, .strategy = strategy_, .disabled_passes = spec_->disabled_passes};
  if (spec_->dump_folder.empty() || rank_ != 0) return options;
  options.dump = [folder = spec_->dump_folder, plan_name, dumps = dumps_](std::string_view pass,
                                                                          const std::string& text) {
    const absl::Status created = FileSystem::Local().CreateFolder(folder);
    if (!created.ok()) return Invalid(created.message());
    return ReplaceFile(absl::StrFormat("%s/%s.%02d.%s.txt", folder, plan_name, (*dumps)[plan_name]++, pass),
                       text);
  };
  return options;
}

absl::Status JobCompiler::LearnVariables(const Graph& graph) {
  for (const Variable& variable : graph.variables) {
    const TensorType type = graph.type(variable.value);
    // An entry that runs on averages has them as its weights.
    const Variable::Kind kind =
        variable.name.starts_with(kAveragePrefix) ? Variable::Kind::kOptimizer : variable.kind;
    const auto known =
        variables_.try_emplace(variable.name, KnownVariable{type, kind, variable.initializer}).first;
    const std::string own(absl::StripPrefix(variable.name, kStatePrefix));
    if (variables_.contains(own) && variables_.contains(absl::StrCat(kStatePrefix, own)))
      return Invalid("the model makes ", own, " both a weight and state");
    if (known->second.kind != kind)
      return Invalid("the model makes ", variable.name, " both a parameter and a statistic");
    if (known->second.type != type) {
      return Invalid("the model makes ", variable.name, " both ", ToString(known->second.type), " and ",
                     ToString(type), "; a weight must not depend on the mode or the batch size");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan> JobCompiler::Lower(Graph graph, const CompileOptions& options) {
  ASSIGN_OR_RETURN(Plan plan, CompileRank(std::move(graph), options, rank_, layouts_));
  for (const plan::Variable& variable : plan.variables()) {
    KnownVariable& known = variables_.at(variable.name());
    if (std::exchange(known.counted, true)) continue;
    const int64_t bytes = RoundUp(TypeOf(variable.before()).bytes(), kBufferAlignment);
    memory_.variables += bytes;
    if (known.kind == Variable::Kind::kOptimizer) memory_.optimizer += bytes;
  }
  for (const plan::Buffer& buffer : plan.buffers()) {
    if (buffer.space() != plan::Buffer::CONSTANT) continue;
    if (buffer.key() == kUnsharedKey || constant_keys_.insert(buffer.key()).second)
      memory_.constants += RoundUp(buffer.bytes(), kBufferAlignment);
  }
  memory_.arena = std::max(memory_.arena, plan.arena_bytes());
  memory_.gathered = std::max(memory_.gathered, plan.gathered_bytes());
  return plan;
}

CompileOptions JobCompiler::OptionsFor(const StepKind& kind) const {
  const bool train = kind.mode == Mode::kTrain;
  std::string name =
      spec_->predicts ? "predict" : absl::StrCat(train ? "train" : "evaluate", "-", kind.batch);
  if (!kind.entry.empty()) name = absl::StrCat(kind.entry, "-", name);
  CompileOptions options = OptionsFor(name);
  if (train) options.training = (*spec_->FindEntry(kind.entry))->training;
  options.precision = spec_->precision;
  options.deterministic = spec_->deterministic || strategy_.fixed_shares;
  options.gradient_traffic = spec_->parallel.gradient_traffic;
  return options;
}

JobCompiler JobCompiler::ForRank(int rank) const {
  JobCompiler other = *this;
  other.rank_ = rank;
  return other;
}

absl::StatusOr<CompiledStep> JobCompiler::CompileStep(const StepKind& kind, Example* example) {
  ASSIGN_OR_RETURN(Graph global, CompileGlobalStep(kind, example));
  return CompileRankStep(kind, std::move(global));
}

absl::StatusOr<Graph> JobCompiler::CompileGlobalStep(const StepKind& kind, Example* example) {
  ASSIGN_OR_RETURN(const EntrySpec* entry, spec_->FindEntry(kind.entry));
  if (kind.mode == Mode::kTrain && !entry->trains())
    return Invalid("the job cannot train: it has no loss to minimise");
  std::set<std::string> averaged;
  for (const auto& [name, variable] : WeightVariables(WeightSet::kAverage)) {
    if (entry->from_average && name != variable) averaged.insert(name);
  }
  ASSIGN_OR_RETURN(Graph graph, Recorder::Record(*spec_, kind, strategy_, example, std::move(averaged)));
  for (const Variable& variable : graph.variables) {
    if (spec_->predicts && variable.updated != kNoValue && variable.kind != Variable::Kind::kState)
      return Invalid("the model assigns to ", variable.name,
                     " in evaluation, but a predictor's weights are fixed; see Scope::State");
  }
  RETURN_IF_ERROR(LearnVariables(graph));
  ASSIGN_OR_RETURN(graph, CompileGlobal(std::move(graph), OptionsFor(kind), homes_));
  RETURN_IF_ERROR(LearnVariables(graph));  // The optimizer's.
  return graph;
}

absl::StatusOr<CompiledStep> JobCompiler::CompileRankStep(const StepKind& kind, Graph graph) {
  CompiledStep step{.model_flops = graph.model_flops,
                    .graph_hash = strategy_.ranks() > 1 ? HashOf(graph) : 0};
  for (const GraphInput& input : graph.inputs)
    step.inputs.push_back(
        {input.name, graph.type(input.value), input.classes, input.indexed, input.from_end, input.batched});
  MoveIndexVerdictLast(graph);
  for (const GraphOutput& output : graph.outputs)
    step.outputs.push_back({output.name, graph.type(output.value)});
  step.index_rules = graph.index_rules;
  if (!step.index_rules.empty()) step.outputs.pop_back();
  ASSIGN_OR_RETURN(step.plan, Lower(std::move(graph), OptionsFor(kind)));
  MarkReadInputs(step.plan, step.inputs);
  for (const plan::Buffer& buffer : step.plan.buffers()) {
    if (IsSlot(buffer) && buffer.space() == plan::Buffer::ARENA && PlansOwnSlots(*spec_))
      memory_.constants += Footprint(buffer);
  }
  return step;
}

absl::Status JobCompiler::CheckParameterTypesMatch() const {
  for (const auto& [pattern, dtype] : spec_->parameter_types) {
    const auto matches = [&](const auto& known) {
      return known.second.kind == Variable::Kind::kParameter && NameMatches(pattern, known.first);
    };
    if (std::ranges::none_of(variables_, matches))
      return Invalid("StoreParameters' pattern \"", pattern,
                     "\" matches no parameter; it must match whole names, with * for any text");
  }
  return absl::OkStatus();
}

bool JobCompiler::ForgetState() {
  bool any = false;
  for (auto& [name, known] : variables_) {
    if (known.kind != Variable::Kind::kState) continue;
    known.initialized = false;
    any = true;
  }
  return any;
}

absl::StatusOr<Initialization> JobCompiler::CompileInitialization() {
  RETURN_IF_ERROR(CheckParameterTypesMatch());
  Initialization initialization;
  Graph graph;
  for (auto& [name, known] : variables_) {
    if (std::exchange(known.initialized, true)) continue;
    if (known.initializer.kind == Initializer::Kind::kValues) {
      RETURN_IF_ERROR(CheckFits(name, known.initializer.values, known.type.dtype));
      initialization.values[name] = known.initializer.values.Cast(known.type.dtype);
      continue;
    }
    graph.origin = {.scope = name};
    graph.AddVariable(name, known.type, known.kind, known.initializer);
    // Drawn with a split's groups as an axis, since random numbers come in ranges.
    const TensorType drawn{known.type.dtype,
                           FactoredShape(known.type.shape, homes_.at(name).sharding[kTensorAxis])};
    graph.variables.back().updated =
        ops::Reshape(graph,
                     ops::Initialize(graph, drawn, known.initializer, spec_->seed,
                                     absl::StripPrefix(name, kAveragePrefix)),
                     known.type.shape);
  }
  initialization.values = OwnParts(std::move(initialization.values));
  const CompileOptions options = ForOneRun(OptionsFor("initialize"));
  ASSIGN_OR_RETURN(graph, CompileGlobal(std::move(graph), options, homes_));
  ASSIGN_OR_RETURN(initialization.plan, Lower(std::move(graph), options));
  ASSIGN_OR_RETURN(memory_.saving, BytesForSaving());
  return initialization;
}

absl::StatusOr<Plan> JobCompiler::CompileGather(const std::vector<std::string>& names) const {
  Graph graph;
  for (const std::string& name : names) {
    const KnownVariable& known = variables_.at(name);
    graph.outputs.push_back({name, graph.AddVariable(name, known.type, known.kind, {})});
  }
  CompileOptions options = ForOneRun(OptionsFor("gather"));
  options.dump = nullptr;
  VariableHomes homes = homes_;
  VariableLayouts layouts = layouts_;
  ASSIGN_OR_RETURN(graph, CompileGlobal(std::move(graph), options, homes));
  return CompileRank(std::move(graph), options, rank_, layouts);
}

bool JobCompiler::IsWholeOnAllRanks(const std::string& variable) const {
  const Home& home = homes_.at(variable);
  return home.sharding == Sharding(kMeshAxes) && (strategy_.pipeline == 1 || home.stage == kEveryStage);
}

std::optional<checkpoint::Region> JobCompiler::RegionOf(const std::string& variable, int rank) const {
  const Mesh mesh = strategy_.mesh();
  const Home& home = homes_.at(variable);
  if (home.stage != kEveryStage && mesh.HostOf(home.stage) != mesh.Coordinate(rank, kStageAxis))
    return std::nullopt;
  const Box box = mesh.BoxOf(variables_.at(variable).type.shape, home.sharding, rank);
  checkpoint::Region region = checkpoint::WholeRegion(box.whole);
  for (const Placement& cut : home.sharding) {
    if (!cut.split() || box.shape[cut.dim] == box.whole[cut.dim]) continue;
    region[cut.dim].clear();
    for (int64_t group = 0; group < cut.groups; ++group) {
      const int64_t begin = box.starts[cut.dim] + group * (box.whole[cut.dim] / cut.groups);
      region[cut.dim].push_back({begin, begin + box.shape[cut.dim] / cut.groups});
    }
  }
  return region;
}

Tensors JobCompiler::OwnParts(Tensors whole) const {
  Tensors parts;
  for (auto& [name, tensor] : whole) {
    const std::optional<checkpoint::Region> own = RegionOf(name, rank_);
    if (!own) continue;
    if (const Shape shape = checkpoint::ShapeOf(*own); shape != tensor.shape()) {
      const Tensor part(tensor.dtype(), shape);
      checkpoint::CopyOverlap(checkpoint::WholeRegion(tensor.shape()), tensor, *own, part);
      tensor = part;
    }
    parts.emplace(name, std::move(tensor));
  }
  return parts;
}

void JobCompiler::ForgetPlans() {
  constant_keys_.clear();
  memory_ = {.variables = memory_.variables, .optimizer = memory_.optimizer};
}

std::map<std::string, TensorType> JobCompiler::WeightTypes() const {
  std::map<std::string, TensorType> types;
  for (const auto& [name, variable] : variables_) {
    if (!name.starts_with(kOptimizerPrefix)) types[name] = variable.type;
  }
  return types;
}

std::map<std::string, std::string> JobCompiler::WeightVariables(WeightSet set,
                                                                const std::string& pattern) const {
  std::map<std::string, std::string> holders;
  for (const auto& [name, type] : WeightTypes()) {
    if (!NameMatches(pattern, name)) continue;
    const std::string average = absl::StrCat(kAveragePrefix, name);
    holders[name] = set == WeightSet::kAverage && variables_.contains(average) ? average : name;
  }
  return holders;
}

absl::Status CheckMemory(const MemoryNeed& memory, const JobSpec& spec, std::optional<int64_t> available) {
  const auto model_is_too_large = [&](int64_t limit) { return memory.variables + memory.saving > limit; };
  const auto within = [&](std::optional<int64_t> limit, std::string_view what) {
    if (!limit || memory.total() <= *limit) return absl::OkStatus();
    return Invalid("the plan needs ", FormatBytes(memory.total()), " of memory on each rank (",
                   FormatBytes(memory.variables), " for weights and optimizer state, ",
                   FormatBytes(memory.constants + memory.arena), " for activations and workspace",
                   memory.saving > 0 ? absl::StrCat(", ", FormatBytes(memory.saving), " for saving") : "",
                   "), but ", what, " ", FormatBytes(*limit),
                   model_is_too_large(*limit) ? "; use a smaller model" : "; use a smaller batch");
  };
  RETURN_IF_ERROR(WithCause({Cause::Kind::kMemoryLimit}, within(spec.memory_limit, "the memory limit is")));
  return WithCause({model_is_too_large(available.value_or(0)) ? Cause::Kind::kModel : Cause::Kind::kBatch},
                   within(available, "a rank's free memory is"));
}

}  // namespace sluice
