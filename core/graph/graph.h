// The SSA graph of one step: a pure function (variables, inputs) -> (variables, outputs).
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/backend/kernel_spec.h"
#include "core/backend/mesh.h"
#include "core/graph/op.h"
#include "core/initializer.h"

namespace sluice {

enum class Role : uint8_t { kForward, kBackward, kUpdate };

enum class Rate : uint8_t {
  kStep,
  kOnce,  // Before the first step, and again when variables that it reads are replaced.
};

// The stage of what each pipeline stage computes or keeps for itself, if it needs it.
inline constexpr int kEveryStage = -1;

// Where a node comes from and when it runs. Nodes derived from another take this from it.
struct Origin {
  std::string scope;     // "layer2.0.conv1"
  std::string location;  // "model.cc:41", or a place in a job file
  Role role = Role::kForward;
  Rate rate = Rate::kStep;
  // Made once, but in place of a batch: what reads it must still run at each step.
  bool synthetic = false;
  // Made again for each micro-batch, though the same in all, so that it need not be kept between them.
  bool transient = false;
  bool recomputed = false;  // The backward pass's copy of a forward node, which must round as that does.
  int stage = kEveryStage;
  int micro_batch = 0;  // After partitioning.
};

std::string ToString(const Origin& origin);  // "layer2.0.conv1 (model.cc:41)"

struct Node {
  const OpDef* op = nullptr;
  ValueIds inputs;
  ValueIds outputs;
  Attrs attrs;
  Origin origin;
};

struct ValueInfo {
  TensorType type;    // Of the whole tensor, and after partitioning of this rank's part.
  Sharding sharding;  // Empty until placement.
};

// Data that enters each step.
struct GraphInput {
  std::string name;
  ValueId value = kNoValue;
  // If it holds class indices: the number of classes.
  std::optional<int64_t> classes;
  // If it indexes an axis: the size of that axis, and whether a negative index may count from its end.
  std::optional<int64_t> indexed;
  bool from_end = true;
  bool batched = true;  // It has its samples on axis 0. Otherwise every rank gets all of it.
};

// The range that some indices must lie in.
struct IndexRule {
  enum class Kind : uint8_t { kFromStart, kFromEitherEnd, kClass };
  Kind kind = Kind::kFromStart;
  int64_t size = 0;
  std::string origin;
  ValueId verdicts = kNoValue;  // One for each row. Only the recorder reads it, and not a GivenGradient's.
};

// The output of a graph that has such rules: the greatest of their verdicts.
inline constexpr char kIndexVerdict[] = "optimizer/index_verdict";

struct GraphOutput {
  std::string name;
  ValueId value = kNoValue;
};

struct GraphConstant {
  ValueId value = kNoValue;
  Tensor tensor;
};

// State that outlives a step. `updated` is written over `value`, after all of that one's readers.
struct Variable {
  enum class Kind : uint8_t {
    kParameter,  // A weight that the optimizer trains unless it is frozen.
    kStatistic,  // A weight that the model updates itself.
    kOptimizer,  // No part of the model: momentum, the step count.
    kState,      // The model updates it too, but it is no weight: a cache of keys and values.
  };
  std::string name;  // Those that are no weights begin with kOptimizerPrefix.
  Kind kind = Kind::kParameter;
  Initializer initializer;
  ValueId value = kNoValue;
  ValueId updated = kNoValue;
  int stage = kEveryStage;  // That keeps it.
  // The names of the repeated blocks that it lies in, from the outermost: "layers.2", "layers.2.experts.0".
  std::vector<std::string> blocks;
};

// The gradient that a user gave an op: nodes apart from the graph, which autodiff copies into it.
struct GivenGradient {
  ValueIds arguments;  // They stand for the gradient of the op's result, that result, and the op's inputs.
  std::vector<GraphConstant> constants;
  std::vector<Node> nodes;
  ValueIds results;   // For each of the op's inputs, or kNoValue.
  ValueIds verdicts;  // Of the nodes' index rules.
};

// Values keep their ids for life. A pass takes the nodes out and appends those that it wants.
//
// The graph keeps its first error, after which Add does nothing, so building needs no error handling.
class Graph {
 public:
  // Stands for the graph's results among a value's readers.
  static constexpr int kResult = -1;

  std::vector<Node> nodes;  // Each after the producers of its inputs.
  std::vector<GraphInput> inputs;
  std::vector<GraphOutput> outputs;
  std::vector<GraphConstant> constants;
  std::vector<Variable> variables;
  std::vector<GivenGradient> given_gradients;
  std::vector<IndexRule> index_rules;  // For indices that the graph computes.
  double model_flops = 0;              // Of the forward and backward passes, with nothing computed twice.
  // Given to each node that Add makes.
  Origin origin;

  ValueId NewValue(TensorType type, Sharding sharding = {});
  ValueId AddInput(const std::string& name, TensorType type);
  ValueId AddConstant(Tensor tensor);
  ValueId AddVariable(const std::string& name, TensorType type, Variable::Kind kind, Initializer initializer);

  // Appends a node and returns its outputs; after an error, `output_count` times kNoValue.
  ValueIds Add(const OpDef& op, const ValueIds& operands, Attrs attrs, size_t output_count);
  ValueId Add(const OpDef& op, const ValueIds& operands, Attrs attrs = {});

  // Keeps the first error, with the current origin before its message.
  void Fail(const absl::Status& status);
  const absl::Status& status() const { return status_; }

  size_t value_count() const { return values_.size(); }
  ValueInfo& info(ValueId value) { return values_[value]; }
  const ValueInfo& info(ValueId value) const { return values_[value]; }
  // By value, since adding a node moves the table. kNoValue is an f32 scalar.
  TensorType type(ValueId value) const;
  Shape shape(ValueId value) const { return type(value).shape; }
  KernelSpec SpecOf(const Node& node) const;

  // The values that no node makes: inputs, constants and variables.
  ValueIds Sources() const;
  // The places that name the step's results: outputs and updated variables.
  std::vector<ValueId*> Results();
  ValueIds ResultValues() const;

  // For each value, the index of the node that makes it, or -1.
  std::vector<int> Producers() const;
  // For each value, the stage that makes or keeps it.
  std::vector<int> Stages() const;
  // For each value, the indices of the nodes that read it, once for each operand. A result has kResult too.
  std::vector<std::vector<int>> Consumers() const;

 private:
  std::vector<ValueInfo> values_;
  absl::Status status_;
};

std::string ToString(const Graph& graph);

// The error for a pattern, of the kind `what`, that matches none of these names of `things`.
absl::Status MatchesNothing(std::string_view what, const std::string& pattern, std::string_view things,
                            const std::vector<std::string>& names);
absl::Status CheckMatchesParameter(const Graph& graph, std::string_view what, const std::string& pattern);

}  // namespace sluice
