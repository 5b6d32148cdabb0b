// A mixture of experts, as in Mixtral.
#pragma once

#include <cstdint>
#include <vector>

#include "job/scope.h"

namespace sluice::nn {

struct ExpertOptions {
  int64_t experts = 8;
  int64_t chosen = 2;     // By each token.
  bool normalize = true;  // Whether the weights of those sum to 1.
  Initializer initializer = Initializer::Normal(0, 0.02);
};

// Means over a layer's tokens, each [experts].
struct Routing {
  Value choices;  // They sum to `chosen`.
  Value probabilities;
};

struct Mixture {
  Value output;
  Routing routing;
};

// Takes each token of x [N,...,width] through the gated MLPs, `hidden` wide, that its router likes best. No
// token is dropped. The parameters are "gate.weight" [experts,width], "experts.gate_proj" and
// "experts.up_proj" [experts,hidden,width], and "experts.down_proj" [experts,width,hidden].
Mixture Experts(const Scope& scope, Value x, int64_t hidden, const ExpertOptions& options = {});

// transformers' load_balancing_loss_func, over these layers. With an even load it is `chosen`.
Value BalancingLoss(const std::vector<Routing>& layers);
// The tokens of the busiest expert of any layer, over an even share.
Value ExpertLoad(const std::vector<Routing>& layers);

}  // namespace sluice::nn
