#include "job/record/recorder.h"

#include <algorithm>
#include <atomic>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/backend/host_tensor.h"
#include "core/base/hash.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "job/record/evaluator.h"
#include "job/record/index_checks.h"

namespace sluice {
namespace {

thread_local Recorder* current_recorder = nullptr;
std::atomic<int64_t> next_serial = 1;

[[nodiscard]] auto MakeCurrent(Recorder& recorder) {
  return absl::Cleanup([outer = std::exchange(current_recorder, &recorder)] { current_recorder = outer; });
}

absl::Status CheckComputable(std::string_view what, DType dtype) {
  if (dtype != DType::kF64) return absl::OkStatus();
  return Invalid(what, " is f64, but a model's float types are f32, f16 and bf16");
}

std::string_view KindInWords(Variable::Kind kind) {
  if (kind == Variable::Kind::kState) return "state";
  return kind == Variable::Kind::kParameter ? "a parameter" : "a statistic";
}

bool WidensIntegers(const Node& node) {
  if (!node.attrs.Has<Expr>() || node.inputs.size() != 1) return false;
  const std::vector<Instr>& code = node.attrs.As<Expr>().code;
  return !IsFloat(code[0].dtype) && code.back().dtype == DType::kI64 &&
         (code.size() == 1 || (code.size() == 2 && code[1].op == ScalarOp::kCast));
}

}  // namespace

Recorder::Recorder(Graph& graph)
    : graph_(graph), serial_(next_serial++), evaluator_(std::make_unique<Evaluator>(graph_)) {}
Recorder::~Recorder() = default;

absl::StatusOr<Graph> Recorder::Record(const JobSpec& spec, const StepKind& kind, const Strategy& strategy,
                                       Example* example, std::set<std::string> averaged) {
  ASSIGN_OR_RETURN(const EntrySpec* entry, spec.FindEntry(kind.entry));
  Graph graph;
  Recorder recorder(graph);
  recorder.training_ = kind.mode == Mode::kTrain;
  recorder.predicting_ = spec.predicts;
  recorder.batch_norm_groups_ = strategy.BatchNormGroups(spec.sync_batch_norm);
  recorder.expert_parts_ = strategy.expert;
  recorder.tensor_parts_ = strategy.tensor;
  recorder.example_ = example;
  recorder.averaged_ = std::move(averaged);
  return recorder.Run(spec, *entry, kind);
}

ValueId Recorder::Extend(Graph& graph, absl::FunctionRef<Value(Recorder&)> code) {
  Recorder recorder(graph);
  const auto restore = MakeCurrent(recorder);
  const size_t rules = graph.index_rules.size();
  const ValueId result = recorder.Id(code(recorder));
  if (graph.index_rules.size() > rules)
    recorder.Refuse("only a model may look up indices, since no others are checked");
  return result;
}

absl::StatusOr<Graph> Recorder::Run(const JobSpec& spec, const EntrySpec& entry, const StepKind& kind) {
  seed_ = spec.seed;
  location_ = spec.location;
  optimizer_ = entry.training;
  evaluating_scopes_ = spec.evaluating_scopes;
  parameter_types_ = spec.parameter_types;
  lora_ = spec.lora;
  for (const InputSpec& input : entry.inputs) DeclareInput(input, kind.ShapeOf(input));
  for (const std::string& rate : optimizer_.GivenRates()) {
    if (training_ && !inputs_.contains(rate)) DeclareInput({.name = rate, .batched = false}, {});
  }
  graph_.origin = {};

  const auto restore = MakeCurrent(*this);
  for (const auto& [name, value] : entry.model(Scope("", Caller()), Inputs())) {
    graph_.origin = {.scope = absl::StrCat("output \"", name, "\""), .location = spec.location};
    graph_.outputs.push_back({name, Id(value)});
  }
  AddIndexVerdict(graph_);
  RETURN_IF_ERROR(graph_.status());
  if (lora_ && entry.name.empty()) RETURN_IF_ERROR(WithCause({Cause::Kind::kLora}, CheckAdapters()));
  if (training_) RETURN_IF_ERROR(CheckPatternsMatch());
  if (training_ && entry.name.empty()) RETURN_IF_ERROR(CheckScopesMatch());
  return std::move(graph_);
}

void Recorder::DeclareInput(const InputSpec& input, const Shape& shape) {
  const TensorType type{input.dtype, shape};
  graph_.origin = {.scope = input.name, .location = location_, .rate = Rate::kOnce, .synthetic = true};
  graph_.Fail(CheckComputable("the input", type.dtype));
  if (!input.synthetic) {
    inputs_[input.name] = graph_.AddInput(input.name, type);
    if (graph_.status().ok()) graph_.inputs.back().batched = input.batched && !predicting_;
    return;
  }
  if (input.synthetic->kind == Initializer::Kind::kValues)
    Refuse("a synthetic input is drawn for each batch size, so it cannot have given values");
  ValueId drawn = ops::Initialize(graph_, type, *input.synthetic, seed_, "input/" + input.name);
  for (const size_t axis : kBatchAxes) drawn = ops::Pin(graph_, drawn, {axis, Placement::Split(0)});
  inputs_[input.name] = drawn;
  synthetic_.insert(drawn);
}

Recorder& Recorder::Current() {
  if (current_recorder != nullptr) return *current_recorder;
  thread_local Graph ignored;
  thread_local Recorder idle(ignored);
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
  recorder.evaluating_ = recorder.IsKeptEvaluating(scope.name_) || scope.evaluating_;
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
  if (const auto found = substitutes_.find(name); found != substitutes_.end()) return Wrap(found->second);
  if (const auto found = inputs_.find(name); found != inputs_.end()) return Wrap(found->second);
  const auto print = [](std::string* out, const auto& input) { out->append(input.first); };
  return Refuse("the job has no input \"", name, "\"; it has: ", absl::StrJoin(inputs_, ", ", print));
}

std::string Recorder::FullName(std::string_view name) const {
  return absl::StrCat(graph_.origin.scope, graph_.origin.scope.empty() ? "" : ".", name);
}

DType Recorder::StoredType(const std::string& parameter) const {
  for (const auto& [pattern, dtype] : std::views::reverse(parameter_types_)) {
    if (NameMatches(pattern, parameter)) return dtype;
  }
  return DType::kF32;
}

Value Recorder::FindVariable(std::string_view name, const TensorType& type, Variable::Kind kind,
                             const Initializer& initializer) {
  const std::string full_name = FullName(name);
  graph_.Fail(CheckComputable(full_name, type.dtype));
  if (full_name.starts_with(kOptimizerPrefix))
    Refuse("the name \"", full_name, "\" begins with \"", kOptimizerPrefix,
           "\", which is kept for the engine's own");
  if (initializer.kind == Initializer::Kind::kValues && initializer.values.shape() != type.shape) {
    Refuse(full_name, " is ", ToString(type.shape), ", but its first values are ",
           ToString(initializer.values.shape()));
  }
  if (initializer.kind == Initializer::Kind::kValues) graph_.Fail(CheckOnHost(full_name, initializer.values));
  if (!graph_.status().ok()) return {};
  const bool averaged = averaged_.contains(full_name);
  const DType own = kind == Variable::Kind::kParameter ? StoredType(full_name) : type.dtype;
  const TensorType stored{averaged ? DType::kF32 : own, type.shape};
  const auto [entry, is_new] = variables_.try_emplace(full_name, graph_.variables.size());
  if (is_new) {
    const std::string_view prefix = averaged                         ? kAveragePrefix
                                    : kind == Variable::Kind::kState ? kStatePrefix
                                                                     : "";
    graph_.AddVariable(absl::StrCat(prefix, full_name), stored, kind, initializer);
    if (graph_.status().ok()) graph_.variables.back().blocks = BlocksOf(full_name);
  }
  if (!graph_.status().ok()) return {};
  const Variable& known = graph_.variables[entry->second];
  if (known.kind != kind)
    return Refuse(full_name, " is asked for as both ", KindInWords(std::min(known.kind, kind)), " and ",
                  KindInWords(std::max(known.kind, kind)));
  if (graph_.type(known.value) != stored) {
    return Refuse(full_name, " is ", ToString(graph_.type(known.value)), " already, so it cannot be ",
                  ToString(stored), "; give each layer a scope of its own");
  }
  return Wrap(ops::Convert(graph_, known.updated == kNoValue ? known.value : known.updated, type.dtype));
}

ValueId Recorder::AsStored(Value parameter, std::string_view name) {
  if (!graph_.status().ok() || (training_ && !Freezes(name))) return Id(parameter);
  return graph_.variables[variables_.at(FullName(name))].value;
}

void Recorder::Assign(std::string_view name, Value value) {
  const ValueId id = Id(value);
  const auto found = variables_.find(FullName(name));
  if (found == variables_.end() || graph_.variables[found->second].kind == Variable::Kind::kParameter) {
    Refuse(FullName(name), " cannot be assigned: it is not a Statistic or State");
    return;
  }
  Variable& variable = graph_.variables[found->second];
  if (graph_.type(variable.value) != graph_.type(id)) {
    Refuse(variable.name, " is ", ToString(graph_.type(variable.value)), ", and cannot be assigned ",
           ToString(graph_.type(id)));
  }
  variable.updated = id;
}

GraphInput* Recorder::InputToCheck(ValueId indices, const IndexRule& rule) {
  ValueId id = indices;
  for (const Node& node : std::views::reverse(graph_.nodes)) {
    // Made-up data stands in for a batch that the loader would check, at no cost to the step.
    if (synthetic_.contains(id)) return nullptr;
    if (node.outputs[0] != id) continue;
    if (node.op->kind == OpKind::kKernel && !WidensIntegers(node)) break;
    id = node.inputs[0];
  }
  const auto input = std::ranges::find(graph_.inputs, id, &GraphInput::value);
  if (input != graph_.inputs.end()) return &*input;
  AddIndexCheck(graph_, indices, rule);
  return nullptr;
}

void Recorder::RequireClasses(Value targets, int64_t classes) {
  if (GraphInput* input = InputToCheck(Id(targets), {IndexRule::Kind::kClass, classes}))
    input->classes = std::min(input->classes.value_or(classes), classes);
}

void Recorder::RequireIndices(ValueId indices, int64_t size, bool from_end) {
  using enum IndexRule::Kind;
  GraphInput* input = InputToCheck(indices, {from_end ? kFromEitherEnd : kFromStart, size});
  if (input == nullptr) return;
  input->indexed = std::min(input->indexed.value_or(size), size);
  input->from_end = input->from_end && from_end;
}

absl::Status Recorder::GiveToEvaluator(ValueId unknown) {
  if (unknown == step_) return Invalid("it is random");
  if (const auto variable = std::ranges::find(graph_.variables, unknown, &Variable::value);
      variable != graph_.variables.end()) {
    return Invalid("it depends on the weight ", variable->name, ", which may change");
  }
  const auto input = std::ranges::find(inputs_, unknown, [](const auto& each) { return each.second; });
  if (input == inputs_.end()) return Invalid("it depends on an argument of an op's gradient");
  const std::string& name = input->first;
  if (example_ != nullptr) example_->bound.insert(name);
  if (example_ == nullptr || example_->tensors == nullptr)
    return Invalid("it depends on the values of the input \"", name, "\", which only a predictor allows");
  RETURN_IF_ERROR(CheckOnHost(absl::StrCat("the input \"", name, "\", on which it depends,"),
                              example_->tensors->at(name)));
  evaluator_->Give(unknown, example_->tensors->at(name));
  return absl::OkStatus();
}

std::optional<Tensor> Recorder::Evaluate(ValueId id, std::string_view what) {
  if (!graph_.status().ok()) return std::nullopt;
  const auto evaluate = [&]() -> absl::StatusOr<Tensor> {
    for (const ValueId unknown : evaluator_->Unknowns(id)) RETURN_IF_ERROR(GiveToEvaluator(unknown));
    return evaluator_->Evaluate(id);
  };
  absl::StatusOr<Tensor> tensor = evaluate();
  if (tensor.ok()) return *std::move(tensor);
  graph_.Fail(Annotate(absl::StrCat(what, " must be known while compiling"), tensor.status()));
  return std::nullopt;
}

ValueId Recorder::Uniform(const Shape& shape) {
  const Draw draw = NextDraw();
  return ops::Random(graph_, shape, draw.key, /*normal=*/false, draw.step);
}

Recorder::Draw Recorder::NextDraw() {
  if (step_ == kNoValue && predicting()) {
    step_ = graph_.AddInput(kDrawCounter, {DType::kI64, {}});
    if (graph_.status().ok()) graph_.inputs.back().batched = false;
  } else if (step_ == kNoValue) {
    step_ = graph_.AddVariable(training_ ? kDrawCounter : kEvaluationDrawCounter, {DType::kI64, {}},
                               Variable::Kind::kOptimizer, Initializer::Constant(0));
    const ValueId next = ops::Map(graph_, {step_}, [](const ops::Scalars& x) { return x[0] + 1; });
    graph_.variables.back().updated = next;
  }
  const std::string& scope = graph_.origin.scope;
  return {StableHash(absl::StrCat(seed_, "/draw/", draws_[scope]++, "/", scope)), step_};
}

}  // namespace sluice
