// LSTM, GRU and RNN.
#include <map>

#include "absl/strings/str_split.h"
#include "core/ops/recurrent.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

using Cell = ops::Sweep::Cell;

enum RecurrentInput : uint8_t {
  kSteps,
  kInputWeight,
  kHiddenWeight,
  kBiases,
  kLengths,
  kFirstState,
  kPeepholes = 7
};

struct RecurrentSizes {
  int64_t steps = 0;
  int64_t batch = 0;
  int64_t directions = 1;
  int64_t size = 0;
  int64_t rows = 0;  // Of the weights.
};

absl::StatusOr<RecurrentSizes> MeasureRecurrence(const Call& call, Cell cell) {
  if (call.rank(kSteps) != 3 || call.rank(kHiddenWeight) != 3)
    return Invalid("X is ", ToString(call.shape(kSteps)), " and R ", ToString(call.shape(kHiddenWeight)),
                   "; both must have rank 3");
  if (call.Int("input_forget") != 0) return Invalid("its attribute input_forget is not supported");
  const bool batch_first = call.Int("layout") != 0;
  const Shape x = call.shape(kSteps);
  const int64_t size = call.shape(kHiddenWeight)[2];
  const RecurrentSizes sizes{x[batch_first ? 1 : 0], x[batch_first ? 0 : 1],
                             call.Text("direction") == "bidirectional" ? 2 : 1, size,
                             ops::Sweep::GatesOf(cell) * size};
  if (call.Int("hidden_size", size) != size)
    return Invalid("hidden_size is ", call.Int("hidden_size"), ", but R has ", size);
  if (sizes.steps < 1 || sizes.steps > ops::kMostRecurrentSteps)
    return Invalid("it has ", sizes.steps, " steps, but must have from 1 to ", ops::kMostRecurrentSteps);
  const int64_t sides = sizes.directions;
  const Shape state = batch_first ? Shape{sizes.batch, sides, size} : Shape{sides, sizes.batch, size};
  const Shape wanted[] = {x,
                          {sides, sizes.rows, x[2]},
                          {sides, sizes.rows, size},
                          {sides, 2 * sizes.rows},
                          {sizes.batch},
                          state,
                          state,
                          {sides, 3 * size}};
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.HasInput(i) && call.shape(i) != wanted[i])
      return Invalid("input ", i, " is ", ToString(call.shape(i)), ", but must be ", ToString(wanted[i]));
  }
  return sizes;
}

absl::Status ChooseActivations(const Call& call, int64_t side, int64_t directions, ops::Sweep& sweep) {
  if (!call.Has("activations")) return absl::OkStatus();
  const std::map<std::string_view, ScalarOp> known{
      {"Relu", ScalarOp::kRelu}, {"Sigmoid", ScalarOp::kLogistic}, {"Tanh", ScalarOp::kTanh}};
  std::vector<ScalarOp*> own{&sweep.fresh};
  if (sweep.cell != Cell::kPlain) own.insert(own.begin(), &sweep.gate);
  if (sweep.cell == Cell::kLstm) own.push_back(&sweep.output);
  const std::vector<std::string_view> names = absl::StrSplit(call.Text("activations"), ' ');
  for (size_t i = side * own.size(); ScalarOp* function : own) {
    if (names.size() < directions * own.size() || !known.contains(names[i])) {
      return Invalid("the list of activations \"", call.Text("activations"), "\" is not supported; it needs ",
                     own.size(), " of Relu, Sigmoid and Tanh for each direction");
    }
    *function = known.at(names[i++]);
  }
  return absl::OkStatus();
}

// One direction's part of an input, in f32.
ValueId OfSide(const Call& call, size_t i, int64_t side, int64_t axis = 0) {
  if (!call.HasInput(i)) return kNoValue;
  Shape shape = call.shape(i);
  shape.erase(shape.begin() + axis);
  return call.Convert(call.Reshape(ops::Part(call.graph(), call.input(i), axis, side, 1), shape),
                      DType::kF32);
}

absl::StatusOr<ops::Sweep> SweepOf(const Call& call, Cell cell, const RecurrentSizes& sizes, int64_t side) {
  ops::Sweep sweep{.cell = cell,
                   .reverse = side == 1 || call.Text("direction") == "reverse",
                   .input_weight = OfSide(call, kInputWeight, side),
                   .hidden_weight = OfSide(call, kHiddenWeight, side),
                   .peepholes = OfSide(call, kPeepholes, side),
                   .lengths = call.input(kLengths),
                   .places = cell == Cell::kGru ? Shape{1, 0, 2} : Shape{0, 2, 3, 1},
                   .resets_first = call.Int("linear_before_reset") == 0};
  if (const ValueId biases = OfSide(call, kBiases, side); biases != kNoValue) {
    sweep.input_bias = ops::Part(call.graph(), biases, 0, 0, sizes.rows);
    sweep.hidden_bias = ops::Part(call.graph(), biases, 0, sizes.rows, sizes.rows);
  }
  if (call.Has("clip")) sweep.clip = call.Float("clip");
  RETURN_IF_ERROR(ChooseActivations(call, side, sizes.directions, sweep));
  RETURN_IF_ERROR(call.graph().status());
  return sweep;
}

template <Cell kCell>
Lowered Recurrent(Call& call) {
  ASSIGN_OR_RETURN(const RecurrentSizes sizes, MeasureRecurrence(call, kCell));
  Graph& graph = call.graph();
  const int64_t batch_first = call.Int("layout") != 0 ? 1 : 0;
  ValueId x = call.Convert(call.input(kSteps), DType::kF32);
  if (batch_first != 0) x = ops::Transpose(graph, x, {1, 0, 2});
  if (call.HasInput(kLengths))
    call.recorder().RequireIndices(call.input(kLengths), sizes.steps + 1, /*from_end=*/false);
  std::vector<ValueIds> results(kCell == Cell::kLstm ? 3 : 2);  // For each output, those of each direction.
  for (int64_t side = 0; side < sizes.directions; ++side) {
    ASSIGN_OR_RETURN(const ops::Sweep sweep, SweepOf(call, kCell, sizes, side));
    ValueIds states;
    for (size_t i = kFirstState; states.size() + 1 < results.size(); ++i)
      states.push_back(call.HasInput(i) ? OfSide(call, i, side, batch_first)
                                        : ops::Fill(graph, {sizes.batch, sizes.size}, DType::kF32, 0));
    results[0].push_back(ops::Recur(graph, sweep, x, states));
    for (size_t i = 0; i < states.size(); ++i) results[i + 1].push_back(states[i]);
  }
  ValueIds outputs;
  for (const ValueIds& sides : results)
    outputs.push_back(
        call.Convert(ops::Stack(graph, sides, outputs.empty() ? 1 : batch_first), call.dtype(kSteps)));
  if (batch_first != 0) outputs[0] = ops::Transpose(graph, outputs[0], {2, 0, 1, 3});
  return outputs;
}

}  // namespace

std::vector<Operator> RecurrentOperators() {
#define SLUICE_RECURRENT_ATTRIBUTES \
  "activations:s clip:f direction=forward|reverse|bidirectional hidden_size:i layout:i "
  return {
      {"GRU", "xww|wnx", Recurrent<Cell::kGru>, SLUICE_RECURRENT_ATTRIBUTES "linear_before_reset:i", 2},
      {"LSTM", "xww|wnxxw", Recurrent<Cell::kLstm>, SLUICE_RECURRENT_ATTRIBUTES "input_forget:i", 3},
      {"RNN", "xww|wnx", Recurrent<Cell::kPlain>, SLUICE_RECURRENT_ATTRIBUTES, 2},
  };
}

}  // namespace sluice::onnx
