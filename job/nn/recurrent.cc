#include "job/nn/recurrent.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/ops/build.h"
#include "job/nn/layers.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice::nn {
namespace {

using ops::Logistic;
using ops::Scalars;

struct Cell {
  std::string_view name;
  int64_t gates = 0;
  size_t states = 0;        // The hidden one comes first.
  bool adds_gates = false;  // It needs only the sums of the input's gates and the hidden state's.
  // From those sums, or else from both in that order, and then the states: the next states.
  Scalars (*step)(const Scalars& x) = nullptr;
};

constexpr Cell kLstm{"Lstm", 4, 2, true, [](const Scalars& x) {
                       const Scalar cell =
                           Logistic(x[1]) * x[5] + Logistic(x[0]) * Apply(ScalarOp::kTanh, x[2]);
                       return Scalars{Logistic(x[3]) * Apply(ScalarOp::kTanh, cell), cell};
                     }};

constexpr Cell kGru{"Gru", 3, 1, false, [](const Scalars& x) {
                      const Scalar fresh = Apply(ScalarOp::kTanh, x[2] + Logistic(x[0] + x[3]) * x[5]);
                      return Scalars{fresh + Logistic(x[1] + x[4]) * (x[6] - fresh)};
                    }};

// One direction of one layer.
class Sweep {
 public:
  Sweep(const Cell& cell, const Scope& scope, std::string suffix, int64_t size, bool bias)
      : cell_(cell), scope_(scope), suffix_(std::move(suffix)), size_(size), bias_(bias) {}

  // Leaves `states` as they are after the last step.
  Value Run(Value x, bool reverse, std::vector<Value>& states) const {
    Recorder& recorder = Recorder::At(scope_);
    Value all = Product("ih", x);
    if (bias_) all = all + (cell_.adds_gates ? Bias("ih") + Bias("hh") : Bias("ih"));
    const std::vector<Value> driven = Unstack(all, 1);
    std::vector<Value> outputs(driven.size());
    for (size_t turn = 0; turn < driven.size() && recorder.graph().status().ok(); ++turn) {
      const size_t t = reverse ? driven.size() - 1 - turn : turn;
      ValueIds operands;
      const Value own = Product("hh", states[0]);
      for (const Value gates : cell_.adds_gates ? std::vector{own + driven[t]}
                                                : std::vector{driven[t], bias_ ? own + Bias("hh") : own}) {
        for (const Value gate : Unstack(Reshape(gates, {x.dim(0), cell_.gates, size_}), 1))
          operands.push_back(recorder.Id(gate));
      }
      for (const Value state : states) operands.push_back(recorder.Id(state));
      if (!recorder.graph().status().ok()) break;
      const ValueIds next = ops::MapMany(recorder.graph(), operands,
                                         [&](ExprBuilder&, const Scalars& v) { return cell_.step(v); });
      for (size_t i = 0; i < states.size(); ++i) states[i] = recorder.Wrap(next[i]);
      outputs[t] = states[0];
    }
    return Stack(outputs, 1);
  }

  static std::vector<Value> Unstack(Value x, int axis) {
    Shape shape = x.shape();
    if (std::ssize(shape) <= axis) return {};
    shape.erase(shape.begin() + axis);
    std::vector<Value> parts(x.dim(axis));
    for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = Reshape(Slice(x, axis, i, i + 1), shape);
    return parts;
  }

 private:
  Value Parameter(const std::string& name, const Shape& shape) const {
    const double bound = 1 / std::sqrt(size_);
    return scope_.Parameter(name + suffix_, shape, Initializer::Uniform(-bound, bound));
  }

  Value Bias(const std::string& from) const { return Parameter("bias_" + from, {cell_.gates * size_}); }

  Value Product(const std::string& from, Value x) const {
    const Value weight = Parameter("weight_" + from, {cell_.gates * size_, x.dim(-1)});
    Recorder& recorder = Recorder::At(scope_);
    return recorder.Wrap(ops::MatMulRows(recorder.graph(), recorder.Id(x), recorder.Id(weight), true));
  }

  const Cell& cell_;
  const Scope& scope_;
  std::string suffix_;
  int64_t size_;
  bool bias_;
};

Recurrence Recur(const Cell& cell, const Scope& scope, Value x, int64_t size,
                 const RecurrentOptions& options) {
  constexpr int64_t kMostSteps = 1 << 14;
  Recorder& recorder = Recorder::At(scope);
  const auto located = recorder.KeepLocation();
  if (x.shape().size() != 3 || x.dim(1) < 1)
    return {recorder.Refuse(cell.name, " input ", ToString(x.shape()),
                            " must be [N,T,features], with T at least 1")};
  const int64_t directions = options.bidirectional ? 2 : 1;
  if (size < 1 || options.layers < 1 || options.layers > kMostSteps / directions / x.dim(1)) {
    return {recorder.Refuse(
        cell.name, " has the size ", size, " and ", options.layers, " layers of ", x.dim(1),
        " steps; each must be at least 1, and the steps of all layers and directions at most ", kMostSteps)};
  }
  if (options.cell && cell.states == 1) return {recorder.Refuse(cell.name, " has no cell state")};
  const Shape state_shape{options.layers * directions, x.dim(0), size};
  std::vector<std::vector<Value>> states;  // For each kind, those of each sweep.
  for (const std::optional<Value>& given : {options.hidden, options.cell}) {
    if (given && given->shape() != state_shape)
      return {recorder.Refuse(cell.name, "'s first state is ", ToString(given->shape()), ", but must be ",
                              ToString(state_shape))};
    const Value zeros = recorder.Wrap(ops::Fill(recorder.graph(), {x.dim(0), size}, DType::kF32, 0));
    states.push_back(given ? Sweep::Unstack(*given, 0) : std::vector(state_shape[0], zeros));
  }
  states.resize(cell.states);
  for (int64_t layer = 0; layer < options.layers && recorder.graph().status().ok(); ++layer) {
    if (layer > 0) x = Dropout(scope, x, options.dropout);
    std::vector<Value> outputs;
    for (int64_t side = 0; side < directions; ++side) {
      std::vector<Value> own;
      own.reserve(states.size());
      for (const std::vector<Value>& kind : states) own.push_back(kind[layer * directions + side]);
      const Sweep sweep(cell, scope, absl::StrCat("_l", layer, side == 0 ? "" : "_reverse"), size,
                        options.bias);
      outputs.push_back(sweep.Run(x, side == 1, own));
      for (size_t i = 0; i < own.size(); ++i) states[i][layer * directions + side] = own[i];
    }
    x = directions == 1 ? outputs[0] : Concat(outputs, 2);
  }
  return {x, Stack(states[0], 0), cell.states > 1 ? Stack(states[1], 0) : Value()};
}

}  // namespace

Recurrence Lstm(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options) {
  return Recur(kLstm, scope, x, size, options);
}

Recurrence Gru(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options) {
  return Recur(kGru, scope, x, size, options);
}

}  // namespace sluice::nn
