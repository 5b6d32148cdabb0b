#include "job/recorder.h"

#include <atomic>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/ops/build.h"
#include "core/status.h"

namespace sluice {
namespace {

thread_local Recorder* current_recorder = nullptr;

absl::Status CheckComputable(std::string_view what, DType dtype) {
  if (!IsFloat(dtype) || dtype == DType::kF32) return absl::OkStatus();
  return Invalid(what, " is ", NameOf(dtype), ", but a model's float type is f32");
}

}  // namespace

absl::StatusOr<Graph> Recorder::Record(const JobSpec& spec, StepKind kind, int ranks) {
  static std::atomic<int64_t> next_serial = 1;
  Recorder recorder;
  recorder.serial_ = next_serial++;
  recorder.training_ = kind.mode == Mode::kTrain;
  recorder.batch_norm_groups_ = spec.sync_batch_norm ? 1 : ranks;
  recorder.location_ = spec.location;
  recorder.DeclareInputs(spec, kind.batch);

  const absl::Cleanup restore = [outer = std::exchange(current_recorder, &recorder)] {
    current_recorder = outer;
  };
  Graph& graph = recorder.graph_;
  for (const auto& [name, value] : spec.model(Scope("", Caller()), Inputs())) {
    graph.origin = {.scope = absl::StrCat("output \"", name, "\""), .location = spec.location};
    graph.outputs.push_back({name, recorder.Id(value)});
  }
  RETURN_IF_ERROR(graph.status());
  return std::move(graph);
}

void Recorder::DeclareInputs(const JobSpec& spec, int64_t batch) {
  for (const InputSpec& input : spec.inputs) {
    TensorType type{input.dtype, input.shape};
    type.shape[0] = batch;
    graph_.origin = {.scope = input.name, .location = location_, .rate = Rate::kOnce, .synthetic = true};
    graph_.Fail(CheckComputable("the input", type.dtype));
    if (input.synthetic) {
      const ValueId whole = ops::Initialize(graph_, type, *input.synthetic, spec.seed, "input/" + input.name);
      inputs_[input.name] = ops::Pin(graph_, whole, {Placement::Split(0)});
    } else {
      inputs_[input.name] = graph_.AddInput(input.name, type);
    }
  }
  graph_.origin = {};
}

Recorder& Recorder::Current() {
  if (current_recorder != nullptr) return *current_recorder;
  thread_local Recorder idle;
  idle.Refuse("no model function is running");
  return idle;
}

void Recorder::Locate(std::string scope, Caller caller) {
  const std::string_view file = caller.file_name();
  graph_.origin = {.scope = std::move(scope), .location = location_};
  if (location_.empty() && !file.empty()) {
    graph_.origin.location = absl::StrCat(file.substr(file.rfind('/') + 1), ":", caller.line());
  }
}

Recorder& Recorder::At(const Scope& scope) {
  Recorder& recorder = Current();
  recorder.Locate(scope.name_, scope.caller_);
  return recorder;
}

Recorder& Recorder::At(Value operand, Caller caller) {
  Recorder& recorder = Current();
  const auto scope = recorder.scopes_.find(operand.id_);
  recorder.Locate(scope == recorder.scopes_.end() ? "" : scope->second, caller);
  return recorder;
}

ValueId Recorder::Id(Value value) {
  if (value.recording_ == serial_) return value.id_;
  Refuse("a Value is unset, or comes from an earlier call of the model function");
  return kNoValue;
}

Value Recorder::Wrap(ValueId id) {
  Value value;
  if (!graph_.status().ok()) return value;
  value.recording_ = serial_;
  value.id_ = id;
  scopes_.try_emplace(id, graph_.origin.scope);
  return value;
}

TensorType Recorder::TypeOf(Value value) const {
  return graph_.type(value.recording_ == serial_ ? value.id_ : kNoValue);
}

Value Recorder::Input(const std::string& name) {
  if (const auto found = inputs_.find(name); found != inputs_.end()) return Wrap(found->second);
  const auto print = [](std::string* out, const auto& input) { out->append(input.first); };
  return Refuse("the job has no input \"", name, "\"; it has: ", absl::StrJoin(inputs_, ", ", print));
}

std::string Recorder::FullName(std::string_view name) const {
  return absl::StrCat(graph_.origin.scope, graph_.origin.scope.empty() ? "" : ".", name);
}

Value Recorder::FindVariable(std::string_view name, const TensorType& type, Variable::Kind kind,
                             const Initializer& initializer) {
  const std::string full_name = FullName(name);
  graph_.Fail(CheckComputable(full_name, type.dtype));
  if (full_name.find('/') != std::string::npos)
    Refuse("the name \"", full_name, "\" has a '/', which is kept for the engine's own");
  if (!graph_.status().ok()) return {};
  const auto [entry, is_new] = variables_.try_emplace(full_name, graph_.variables.size());
  if (is_new) return Wrap(graph_.AddVariable(full_name, type, kind, initializer));
  const Variable& known = graph_.variables[entry->second];
  if (known.kind != kind) return Refuse(full_name, " is asked for as both a parameter and a statistic");
  if (graph_.type(known.value) != type) {
    return Refuse(full_name, " is ", ToString(graph_.type(known.value)), " already, so it cannot be ",
                  ToString(type), "; give each layer a scope of its own");
  }
  return Wrap(known.updated == kNoValue ? known.value : known.updated);
}

void Recorder::Assign(std::string_view name, Value value) {
  const ValueId id = Id(value);
  const auto found = variables_.find(FullName(name));
  if (found == variables_.end() || graph_.variables[found->second].kind != Variable::Kind::kStatistic) {
    Refuse(FullName(name), " cannot be assigned: it is not a Statistic");
    return;
  }
  Variable& variable = graph_.variables[found->second];
  if (graph_.type(variable.value) != graph_.type(id)) {
    Refuse(variable.name, " is ", ToString(graph_.type(variable.value)), ", and cannot be assigned ",
           ToString(graph_.type(id)));
  }
  variable.updated = id;
}

void Recorder::RequireClasses(Value targets, int64_t classes) {
  ValueId id = Id(targets);
  for (const Node& node : std::views::reverse(graph_.nodes)) {
    if (node.op->kind == OpKind::kView && node.outputs[0] == id) id = node.inputs[0];
  }
  for (GraphInput& input : graph_.inputs) {
    if (input.value == id) input.classes = std::min(input.classes.value_or(classes), classes);
  }
}

}  // namespace sluice
