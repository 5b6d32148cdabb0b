#include "core/ops/recurrent.h"

#include "core/ops/composed.h"

namespace sluice::ops {
namespace {

class Sweeper {
 public:
  Sweeper(Graph& graph, const Sweep& sweep)
      : graph_(graph), sweep_(sweep), size_(graph.shape(sweep.hidden_weight).back()) {
    if (sweep.cell == Sweep::Cell::kGru && !sweep.resets_first) {
      hidden_bias_ = sweep.hidden_bias;
    } else if (sweep.input_bias != kNoValue) {
      input_bias_ = Sum(sweep.input_bias, sweep.hidden_bias);
    }
  }

  // All steps' gates, as far as the input decides them.
  ValueId Driven(ValueId x) { return Sum(MatMulRows(graph_, x, sweep_.input_weight, true), input_bias_); }

  ValueIds Step(ValueId driven, const ValueIds& states) {
    if (sweep_.cell == Sweep::Cell::kGru) return {Gru(driven, states[0])};
    const ValueId sums = Sum(MatMul(graph_, states[0], sweep_.hidden_weight, false, true), driven);
    if (sweep_.cell == Sweep::Cell::kLstm) return Lstm(sums, states[1]);
    return {Map(graph_, {sums}, [&](const Scalars& x) { return Activated(sweep_.fresh, x[0]); })};
  }

 private:
  ValueId Sum(ValueId x, ValueId term) {
    return term == kNoValue ? x : Map(graph_, ScalarOp::kAdd, {x, term});
  }

  ValueId GateOf(ValueId all, int gate, int64_t axis = 1) {
    return Part(graph_, all, axis, sweep_.places[gate] * size_, size_);
  }

  Scalar Activated(ScalarOp function, Scalar x) const {
    if (sweep_.clip)
      x = Apply(ScalarOp::kMin, Apply(ScalarOp::kMax, x, x.Like(-*sweep_.clip)), x.Like(*sweep_.clip));
    return Apply(function, x);
  }

  ValueIds Lstm(ValueId sums, ValueId last_cell) {
    ValueIds operands{GateOf(sums, 0), GateOf(sums, 1), GateOf(sums, 2), GateOf(sums, 3), last_cell};
    for (int64_t i = 0; i < 3 && sweep_.peepholes != kNoValue; ++i)
      operands.push_back(Part(graph_, sweep_.peepholes, 0, i * size_, size_));
    return MapMany(graph_, operands, [&](ExprBuilder&, const Scalars& x) {
      const auto gate = [&](Scalar sum, size_t peephole, Scalar cell) {
        return Activated(sweep_.gate, peephole < x.size() ? sum + x[peephole] * cell : sum);
      };
      const Scalar cell = gate(x[1], 7, x[4]) * x[4] + gate(x[0], 5, x[4]) * Activated(sweep_.fresh, x[2]);
      return Scalars{gate(x[3], 6, cell) * Apply(sweep_.output, cell), cell};
    });
  }

  ValueId Gru(ValueId driven, ValueId hidden) {
    const ValueId own = Sum(MatMul(graph_, hidden, sweep_.hidden_weight, false, true), hidden_bias_);
    ValueIds operands{GateOf(driven, 0), GateOf(own, 0), GateOf(driven, 1), GateOf(own, 1), GateOf(driven, 2),
                      GateOf(own, 2),    hidden};
    const auto reset = [&](const Scalars& x) { return Activated(sweep_.gate, x[0] + x[1]); };
    if (sweep_.resets_first) {
      const ValueId kept = Map(graph_, operands, [&](const Scalars& x) { return reset(x) * x[6]; });
      operands[5] = MatMul(graph_, kept, GateOf(sweep_.hidden_weight, 2, 0), false, true);
    }
    return Map(graph_, operands, [&](const Scalars& x) {
      const Scalar fresh = Activated(sweep_.fresh, x[4] + (sweep_.resets_first ? x[5] : reset(x) * x[5]));
      return fresh + Activated(sweep_.gate, x[2] + x[3]) * (x[6] - fresh);
    });
  }

  Graph& graph_;
  const Sweep& sweep_;
  int64_t size_;
  // The second joins the first wherever the cell only adds them.
  ValueId input_bias_ = sweep_.input_bias;
  ValueId hidden_bias_ = kNoValue;
};

}  // namespace

ValueId Recur(Graph& graph, const Sweep& sweep, ValueId x, ValueIds& states) {
  Sweeper sweeper(graph, sweep);
  const ValueId driven = sweeper.Driven(x);
  if (!graph.status().ok()) return kNoValue;
  const Shape shape = graph.shape(driven);
  const ValueId lengths = sweep.lengths == kNoValue ? kNoValue : Reshape(graph, sweep.lengths, {shape[1], 1});
  ValueIds outputs(shape[0], kNoValue);
  for (int64_t turn = 0; turn < shape[0] && graph.status().ok(); ++turn) {
    const int64_t t = sweep.reverse ? shape[0] - 1 - turn : turn;
    ValueIds next = sweeper.Step(Reshape(graph, Part(graph, driven, 0, t, 1), {shape[1], shape[2]}), states);
    outputs[t] = next[0];
    const auto until_the_end = [&](ValueId before, ValueId after) {
      return Map(graph, {lengths, before, after}, [&](const Scalars& v) {
        return Select(static_cast<double>(t) < Cast(v[0], DType::kI64), v[1],
                      after == kNoValue ? v[1].Like(0) : v[2]);
      });
    };
    if (lengths != kNoValue) {
      outputs[t] = until_the_end(next[0], kNoValue);
      for (size_t i = 0; i < next.size(); ++i) next[i] = until_the_end(next[i], states[i]);
    }
    states = next;
  }
  return Stack(graph, outputs, 0);
}

}  // namespace sluice::ops
