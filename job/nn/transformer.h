// The layers of transformers, with PyTorch's variable names, weight layouts and default initialisation.
#pragma once

#include <cstdint>
#include <optional>

#include "job/scope.h"

namespace sluice::nn {

struct EmbeddingOptions {
  Initializer weight_initializer = Initializer::Normal(0, 1);
  std::optional<int64_t> padding;  // An id whose row gets no gradient from being looked up.
};
// The rows of a weight [count, width] that the integer `ids` name, on a new last axis. An id that is
// negative, or `count` or more, is an error.
Value Embedding(const Scope& scope, Value ids, int64_t count, int64_t width,
                const EmbeddingOptions& options = {});

struct LayerNormOptions {
  double eps = 1e-5;
  bool weight = true;
  bool bias = true;
};
// Over the last axis.
Value LayerNorm(const Scope& scope, Value x, const LayerNormOptions& options = {});

struct RmsNormOptions {
  double eps = 0x1p-23;  // That of f32.
  bool weight = true;
};
// Over the last axis.
Value RmsNorm(const Scope& scope, Value x, const RmsNormOptions& options = {});

enum class GeluForm : uint8_t { kExact, kTanh };
Value Gelu(Value x, GeluForm form = GeluForm::kExact, Caller caller = Caller::current());

struct AttentionOptions {
  // A query sees no key after the one at which it stands: query t at key t, unless there are `offsets`.
  bool causal = false;
  // The probability of dropping each attention weight in training. It is drawn as for Dropout.
  double dropout = 0;
  // What multiplies the scores: 1 / sqrt(D) by default.
  std::optional<double> scale;
  // A query sees only the last so many keys, its own included. Needs `causal`.
  std::optional<int64_t> window;
  // Integers [B,T] and [B,S], both or neither. A query sees only keys whose id equals its own, which masks
  // padding and keeps packed documents apart. The ids may be in any order.
  std::optional<Value> query_segments;
  std::optional<Value> key_segments;
  // Integers [B]: query t of row b stands at key offsets[b] + t. Needs `causal`. The keys and values after
  // the last query's may hold anything, as the unused end of a cache does.
  std::optional<Value> offsets;
};
// PyTorch's scaled_dot_product_attention. q is [B,H,T,D], k and v are [B,G,S,D], and the result is like q.
// G divides H, and query head h uses key head h / (H / G). A query that sees no key gives 0, and passes no
// gradient. The T x S scores are never stored, and blocks of them that are all hidden are not computed.
Value Attention(const Scope& scope, Value q, Value k, Value v, const AttentionOptions& options = {});

}  // namespace sluice::nn
