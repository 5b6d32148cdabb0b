// How a job is spread over its ranks, and the precision in which it computes.
#pragma once

#include <cstdint>
#include <optional>

namespace sluice {

// What the data-parallel ranks divide among them, in place of each keeping all of it: ZeRO 1, 2 and 3.
enum class Shard : uint8_t {
  kNone,
  kOptimizer,
  kGradients,   // And the optimizer's state.
  kParameters,  // And both of those.
};

// The type in which the data-parallel ranks sum their gradients.
enum class GradientTraffic : uint8_t {
  kF32,
  kBf16,  // Half the bytes. Each rank's gradient, and each partial sum, is rounded to 8 bits.
};

// The ranks that `tensor`, `context` and `pipeline` leave over are data parallel. None of this changes what a
// step computes, except that batch norm works on each micro-batch by itself, and that bf16 traffic rounds.
struct Parallel {
  std::optional<int> tensor;         // Ranks that share each layer's weights. 1 by default.
  std::optional<int> pipeline;       // Stages, each with some of the layers. 1 by default.
  std::optional<int> micro_batches;  // Must divide the batch. 1 by default.
  std::optional<Shard> shard;
  std::optional<bool> recompute;  // Computes activations again in the backward pass, to save memory.
  // The planner chooses all that is unset: the fastest by its cost model that fits in memory.
  bool automatic = false;
  GradientTraffic gradient_traffic = GradientTraffic::kF32;  // Never the planner's choice.
  std::optional<int> expert;      // Of the data-parallel ranks, so many divide each layer's experts.
  std::optional<int> context;     // Ranks that divide each sequence.
  std::optional<int> interleave;  // Chunks of layers on each stage.
  // The batch is so many shares, which gives the same bits on any number of data-parallel ranks that divides
  // it. It takes the place of `micro_batches`.
  std::optional<int> fixed_shares;

  bool operator==(const Parallel&) const = default;
};

// Weights, their gradients' sums and the optimizer stay in f32.
enum class Precision : uint8_t {
  kF32,
  kTf32,  // On CUDA, products round their operands to 10 bits of mantissa.
  kBf16,
  kF16,  // With dynamic loss scaling.
};

}  // namespace sluice
