// An op with its attributes and operand types: all that is needed to choose and prepare a kernel.
#pragma once

#include <vector>

#include "core/backend/attrs.h"
#include "core/backend/expr.h"
#include "core/backend/tensor_type.h"

namespace sluice {

struct OpDef;

// The headers in core/ops give each op's operands and attributes.
struct KernelSpec {
  const OpDef* op = nullptr;
  Attrs attrs;
  std::vector<TensorType> inputs;
  std::vector<TensorType> outputs;
};

}  // namespace sluice
