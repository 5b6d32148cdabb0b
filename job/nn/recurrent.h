// Recurrent layers, with PyTorch's names, gates and first weights. They are unrolled, so the plan grows with
// the length.
#pragma once

#include <cstdint>
#include <optional>

#include "job/scope.h"

namespace sluice::nn {

struct RecurrentOptions {
  int64_t layers = 1;
  bool bidirectional = false;
  bool bias = true;
  double dropout = 0;  // Between layers.
  // The first state, shaped as the last is; zeros by default.
  std::optional<Value> hidden;
  std::optional<Value> cell;
};

struct Recurrence {
  Value output;  // [N,T,directions * size]
  Value hidden;  // After the last step: [layers * directions,N,size]
  Value cell;    // Likewise, of an LSTM alone.
};

// x is [N,T,features], as with batch_first=True.
Recurrence Lstm(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options = {});
Recurrence Gru(const Scope& scope, Value x, int64_t size, const RecurrentOptions& options = {});

}  // namespace sluice::nn
