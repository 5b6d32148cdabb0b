#include "job/nn/recurrent.h"

#include <cmath>
#include <vector>

#include "core/ops/recurrent.h"
#include "job/nn/layers.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice::nn {
namespace {

using Cell = ops::Sweep::Cell;

std::vector<Value> Unstack(Value x) {
  std::vector<Value> parts(x.dim(0));
  for (int64_t i = 0; i < x.dim(0); ++i) parts[i] = Reshape(Slice(x, 0, i, i + 1), {x.dim(1), x.dim(2)});
  return parts;
}

// Of one direction of one layer, whose names end in `suffix`.
ops::Sweep WeightsOf(Cell cell, const Scope& scope, const std::string& suffix, int64_t features, int64_t size,
                     bool bias) {
  const int64_t rows = ops::Sweep::GatesOf(cell) * size;
  const double bound = 1 / std::sqrt(size);
  const auto parameter = [&](const std::string& name, const Shape& shape) {
    return Recorder::At(scope).Id(scope.Parameter(name + suffix, shape, Initializer::Uniform(-bound, bound)));
  };
  return {.cell = cell,
          .input_weight = parameter("weight_ih", {rows, features}),
          .hidden_weight = parameter("weight_hh", {rows, size}),
          .input_bias = bias ? parameter("bias_ih", {rows}) : kNoValue,
          .hidden_bias = bias ? parameter("bias_hh", {rows}) : kNoValue};
}

Recurrence RecurrentLayers(Cell cell, const Scope& scope, Value x, int64_t size,
                           const RecurrentOptions& options) {
  const std::string_view name = cell == Cell::kLstm ? "Lstm" : "Gru";
  Recorder& recorder = Recorder::At(scope);
  const auto located = recorder.KeepLocation();
  if (x.shape().size() != 3 || x.dim(1) < 1)
    return {
        recorder.Refuse(name, " input ", ToString(x.shape()), " must be [N,T,features], with T at least 1")};
  const int64_t directions = options.bidirectional ? 2 : 1;
  if (size < 1 || options.layers < 1 || options.layers > ops::kMostRecurrentSteps / directions / x.dim(1)) {
    return {recorder.Refuse(
        name, " has the size ", size, " and ", options.layers, " layers of ", x.dim(1),
        " steps; each must be at least 1, and the steps of all layers and directions at most ",
        ops::kMostRecurrentSteps)};
  }
  if (options.cell && cell == Cell::kGru) return {recorder.Refuse(name, " has no cell state")};
  const Shape state_shape{options.layers * directions, x.dim(0), size};
  std::vector<std::vector<Value>> states;  // For each kind, those of each sweep.
  for (const std::optional<Value>& given : {options.hidden, options.cell}) {
    if (given && given->shape() != state_shape)
      return {recorder.Refuse(name, "'s first state is ", ToString(given->shape()), ", but must be ",
                              ToString(state_shape))};
    const Value zeros = recorder.Wrap(ops::Fill(recorder.graph(), {x.dim(0), size}, DType::kF32, 0));
    states.push_back(given ? Unstack(*given) : std::vector(state_shape[0], zeros));
  }
  states.resize(cell == Cell::kLstm ? 2 : 1);
  // Time comes first, so that each step's rows lie together.
  x = Transpose(x, {1, 0, 2});
  for (int64_t layer = 0; layer < options.layers && recorder.graph().status().ok(); ++layer) {
    if (layer > 0) x = Dropout(scope, x, options.dropout);
    std::vector<Value> outputs;
    for (int64_t side = 0; side < directions; ++side) {
      ValueIds own;
      for (const std::vector<Value>& kind : states)
        own.push_back(recorder.Id(kind[layer * directions + side]));
      ops::Sweep sweep = WeightsOf(cell, scope, absl::StrCat("_l", layer, side == 0 ? "" : "_reverse"),
                                   x.dim(2), size, options.bias);
      sweep.reverse = side == 1;
      if (!recorder.graph().status().ok()) return {};
      outputs.push_back(recorder.Wrap(ops::Recur(recorder.graph(), sweep, recorder.Id(x), own)));
      for (size_t i = 0; i < own.size(); ++i) states[i][layer * directions + side] = recorder.Wrap(own[i]);
    }
    x = directions == 1 ? outputs[0] : Concat(outputs, 2);
  }
  return {Transpose(x, {1, 0, 2}), Stack(states[0], 0), cell == Cell::kLstm ? Stack(states[1], 0) : Value()};
}

}  // namespace

Recurrence Lstm(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options) {
  return RecurrentLayers(Cell::kLstm, scope, x, size, options);
}

Recurrence Gru(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options) {
  return RecurrentLayers(Cell::kGru, scope, x, size, options);
}

}  // namespace sluice::nn
