// Turns one call of a model function into a Graph. What is behind Scope and Value.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "core/graph/graph.h"
#include "job/record/job_spec.h"
#include "job/scope.h"

namespace sluice {

class Evaluator;

// What keys random numbers: a variable, or a predictor's last input.
inline constexpr char kDrawCounter[] = "optimizer/draws";
// Evaluations have their own, so that they change nothing in training.
inline constexpr char kEvaluationDrawCounter[] = "optimizer/evaluation_draws";

class Recorder {
 public:
  // The forward graph for one kind of step, with the groups that `strategy` gives batch norm. The
  // `averaged` weights are read from their averages.
  static absl::StatusOr<Graph> Record(const JobSpec& spec, const StepKind& kind, const Strategy& strategy,
                                      Example* example = nullptr, std::set<std::string> averaged = {});
  // Lets `code` add nodes to a graph that has been recorded already, and returns its result.
  static ValueId Extend(Graph& graph, absl::FunctionRef<Value(Recorder&)> code);
  ~Recorder();

  // That of the model function which this thread is running. Outside one, a recorder that ignores all.
  static Recorder& Current();

  // These say where the next nodes come from: a scope, or a call that continues `operand`'s scope.
  static Recorder& At(const Scope& scope);
  static Recorder& At(Value operand, Caller caller);

  Graph& graph() { return graph_; }
  // Whether the step has a backward pass.
  bool differentiates() const { return training_; }
  // Whether the layers of the scope that was named last run as in training.
  bool training() const { return training_ && !evaluating_; }
  // The same for a `module` within the scope `outer`, where that is no Scope.
  bool Trains(const std::string& outer, const std::string& module);
  bool predicting() const { return predicting_; }
  const Parts& batch_norm_groups() const { return batch_norm_groups_; }
  // The ranks that may share one layer.
  int tensor_parts() const { return tensor_parts_; }
  int expert_parts() const { return expert_parts_; }

  // Fails the graph for a value that is not from this call of the model.
  ValueId Id(Value value);
  Value Wrap(ValueId id);
  TensorType TypeOf(Value value) const;

  template <typename... Parts>
  Value Refuse(const Parts&... parts) {
    graph_.Fail(absl::InvalidArgumentError(absl::StrCat(parts...)));
    return {};
  }

  // While the result lives, errors quote the present line, and none of the calls that follow.
  [[nodiscard]] auto KeepLocation() {
    return absl::Cleanup(
        [this, outer = std::exchange(location_, graph_.origin.location)] { location_ = outer; });
  }

  Value Input(const std::string& name);
  // Makes Input give this from now on.
  void Substitute(const std::string& name, Value value) { substitutes_[name] = Id(value); }
  void MarkBlock() { blocks_.insert(graph_.origin.scope); }
  // `name` is within the current scope.
  Value FindVariable(std::string_view name, const TensorType& type, Variable::Kind kind,
                     const Initializer& initializer);
  // A parameter in the type in which it is stored, unless this step trains it.
  ValueId AsStored(Value parameter, std::string_view name);
  void Assign(std::string_view name, Value value);
  // Whether a pattern of Freeze matches `name`, within the current scope. That pattern then need not match a
  // parameter, so ask only about a tensor that freezing keeps unchanged.
  bool Freezes(std::string_view name);
  // Those of the linear layer that is the current scope, or null.
  const LoraOptions* AdapterOfLayer();
  // Makes each step check the targets: before it starts if they are an input, and otherwise as it runs.
  void RequireClasses(Value targets, int64_t classes);
  // Likewise for indices into an axis of `size`, which with `from_end` may be negative.
  void RequireIndices(ValueId indices, int64_t size, bool from_end = true);

  // The elements of a value that decides a shape. It may depend on constants and, in a predictor, on inputs,
  // whose values then choose the plan. Otherwise the graph fails, with `what` as the subject of the message.
  std::optional<Tensor> Evaluate(ValueId id, std::string_view what);
  Evaluator& evaluator() { return *evaluator_; }

  // Numbers on [0, 1) that differ for each call and each step. In a prediction, the step is an i64 input that
  // follows the declared ones.
  ValueId Uniform(const Shape& shape);
  // What keys such numbers, for an op that draws its own.
  struct Draw {
    uint64_t key = 0;
    ValueId step = kNoValue;
  };
  Draw NextDraw();

 private:
  explicit Recorder(Graph& graph);
  absl::StatusOr<Graph> Run(const JobSpec& spec, const EntrySpec& entry, const StepKind& kind);
  DType StoredType(const std::string& parameter) const;
  std::vector<std::string> BlocksOf(const std::string& full_name) const;
  bool IsKeptEvaluating(const std::string& scope);
  absl::Status CheckPatternsMatch();
  absl::Status CheckScopesMatch() const;
  absl::Status CheckAdapters() const;
  void DeclareInput(const InputSpec& input, const Shape& shape);
  // The input that `indices` are, or are a view or a wider copy of. If there is none, the graph checks them.
  GraphInput* InputToCheck(ValueId indices, const IndexRule& rule);
  absl::Status GiveToEvaluator(ValueId unknown);
  void Locate(std::string scope, Caller caller);
  std::string FullName(std::string_view name) const;

  Graph& graph_;
  int64_t serial_;  // Tells this call's values from those of others.
  bool training_ = false;
  bool predicting_ = false;
  Parts batch_norm_groups_;
  int tensor_parts_ = 1;
  int expert_parts_ = 1;
  uint64_t seed_ = 0;
  bool evaluating_ = false;
  Training optimizer_;
  std::vector<std::string> evaluating_scopes_;  // Shell patterns.
  // What patterns have been held against, besides the parameters.
  std::set<std::string> asked_frozen_;
  std::set<std::string> seen_scopes_;
  std::vector<std::string> linear_layers_;
  std::optional<LoraOptions> lora_;
  std::set<std::string> blocks_;
  std::set<std::string> averaged_;
  std::vector<std::pair<std::string, DType>> parameter_types_;
  Example* example_ = nullptr;
  std::unique_ptr<Evaluator> evaluator_;
  ValueId step_ = kNoValue;           // What keys random numbers, once some are drawn.
  std::map<std::string, int> draws_;  // For each scope.
  std::string location_;              // In place of callers' lines, if set.
  std::map<std::string, ValueId> inputs_;
  std::map<std::string, ValueId> substitutes_;
  std::set<ValueId> synthetic_;
  std::map<std::string, size_t> variables_;
  std::map<ValueId, std::string> scopes_;
};

}  // namespace sluice
