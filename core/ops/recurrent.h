// One direction of a recurrent layer, unrolled.
#pragma once

#include "core/ops/build.h"

namespace sluice::ops {

// The plan grows with them.
inline constexpr int64_t kMostRecurrentSteps = 1 << 14;

struct Sweep {
  // The gates of the second are reset, update and new; those of the third input, forget, new and output.
  enum class Cell : uint8_t { kPlain, kGru, kLstm };
  static int64_t GatesOf(Cell cell) { return cell == Cell::kPlain ? 1 : cell == Cell::kGru ? 3 : 4; }

  Cell cell = Cell::kPlain;
  bool reverse = false;
  ValueId input_weight = kNoValue;   // [gates * size, features]
  ValueId hidden_weight = kNoValue;  // [gates * size, size]
  // These may be left out: both biases, the cell's [3 * size] weights in the input, output and forget gates,
  // and the steps of each sample, beyond which its output is 0 and its states stay.
  ValueId input_bias = kNoValue;
  ValueId hidden_bias = kNoValue;
  ValueId peepholes = kNoValue;
  ValueId lengths = kNoValue;

  Shape places{0, 1, 2, 3};   // Of each gate among the weights' rows.
  bool resets_first = false;  // A GRU's gate applies to the state, not to its product.
  ScalarOp gate = ScalarOp::kLogistic;
  ScalarOp fresh = ScalarOp::kTanh;
  ScalarOp output = ScalarOp::kTanh;
  std::optional<double> clip;  // Of what the first two are given.
};

// From x [T,N,features] to [T,N,size]. `states` has the hidden one [N,size] and an LSTM's cell, and is left
// as they are after the last step.
ValueId Recur(Graph& graph, const Sweep& sweep, ValueId x, ValueIds& states);

}  // namespace sluice::ops
