// For linear layers other than nn::Linear.
#pragma once

#include "job/scope.h"

namespace sluice::nn {

// The result `y` of the layer `scope` on `x`, with its adapter's if JobBuilder::Lora gives it one.
Value WithAdapter(const Scope& scope, Value x, Value y);

}  // namespace sluice::nn
