// Small jobs whose sizes divide by little, and a way to run them on any layout.
#pragma once

#include "test/job/api/support.h"

namespace sluice::test {

struct Example {
  JobBuilder job;
  Tensors inputs;
};

inline constexpr models::Gpt2Options kSmallGpt2{
    .layers = 4, .heads = 5, .width = 20, .context = 7, .vocab = 11, .dropout = 0.1};

inline constexpr Sgd kExampleSgd{.lr = 0.2, .momentum = 0.5};

Example Gpt2Example(const models::Gpt2Options& options, int64_t batch,
                    const Optimizer& optimizer = kExampleSgd);
Example VitExample();
Example OnnxExample();
// Two blocks, with batch norm and `width` channels.
Example ResNetExample(int64_t batch, int64_t width);
// With rotary positions, two query heads for each key head, and the balancing loss.
Example MixtralExample();
// With ops that have gradients of their own, or else with plain functions that have the same.
Example CustomOpsExample(bool given_gradients);

// The losses of three steps, an evaluation, and then the weights.
Tensors Train(const Example& example, const Parallel& parallel, const Cluster& cluster = {});

// The lines of a plan's listing that have this text.
int CountLines(const PlanSummary& plan, std::string_view text);

}  // namespace sluice::test
