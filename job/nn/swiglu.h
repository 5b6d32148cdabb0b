// The gate of Llama's MLP, and of an expert.
#pragma once

#include "job/custom_op.h"
#include "job/ops.h"

namespace sluice::nn {

// As one formula, its gradient needs only its operands.
inline Value Swiglu(Value gate, Value up) {
  const CustomOp gated{.name = "swiglu",
                       .forward = [](const std::vector<Value>& in) { return Silu(in[0]) * in[1]; }};
  return gated({gate, up});
}

}  // namespace sluice::nn
