// Tells how the values of a graph were made, for the importer's patterns.
#pragma once

#include <optional>
#include <vector>

#include "core/graph/graph.h"
#include "job/record/evaluator.h"

namespace sluice::onnx {

// An elementwise node's input, or a number in its formula.
struct Term {
  ValueId value = kNoValue;
  double number = 0;
};

// A node that applies one scalar op. One that only broadcasts is a kInput of one term.
struct Step {
  ScalarOp op = ScalarOp::kConstant;
  std::vector<Term> terms;
};

// It adds nothing to the graph, whose nodes it points into.
class Inspector {
 public:
  explicit Inspector(const Graph& graph) : graph_(graph), evaluator_(graph) {}

  const Graph& graph() const { return graph_; }
  // Null unless `op` makes the value.
  const Node* Producer(ValueId value, const OpDef& op) const;
  Step StepOf(ValueId value) const;
  // The terms of the step that makes `value`, or absent ones if it is no `op`.
  std::vector<Term> TermsOf(ValueId value, ScalarOp op) const;
  // Nothing if it depends on an input or a weight, or is too large.
  std::optional<Tensor> ConstantOf(ValueId value);
  std::optional<double> NumberOf(const Term& term);

 private:
  const Graph& graph_;
  Evaluator evaluator_;
};

}  // namespace sluice::onnx
