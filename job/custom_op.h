// Ops of your own. They need no kernels, so they run on every back end and with every kind of parallelism.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "job/scope.h"

namespace sluice {

// One for each input of an op. An input with std::nullopt gets no gradient.
using Gradients = std::vector<std::optional<Value>>;

struct CustomOp {
  std::string name;  // For errors.

  // Written with other ops. If all are elementwise, they become one scalar expression: one kernel, of whose
  // steps the backward pass stores none.
  std::function<Value(const std::vector<Value>& inputs)> forward;

  // Optional: replaces the derivative of `forward`. Both must then read nothing but their arguments and
  // constants. A gradient has its input's type, and is summed over any axes that the input broadcasts along.
  std::function<Gradients(const std::vector<Value>& inputs, Value result, Value result_gradient)> gradient;

  // Applies the op, in a model function.
  Value operator()(const std::vector<Value>& inputs, Caller caller = Caller::current()) const;
};

}  // namespace sluice
