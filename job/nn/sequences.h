// Where the tokens of a causal language model stand: in rows of their own, packed, or after a cache.
#pragma once

#include <cstdint>
#include <optional>

#include "job/nn/transformer.h"
#include "job/scope.h"

namespace sluice::nn {

class Sequences {
 public:
  // Each row of the tokens [N,T] is one sequence.
  Sequences() = default;
  // A row holds several, which do not see each other. `positions` [N,T] are 0 where one begins.
  static Sequences Packed(Value positions);

  // The keys and values of earlier calls, which are kept as Scope::State.
  struct Cache {
    int64_t length = 0;  // For each row.
    DType dtype = DType::kF32;
    Value offsets;  // [N]: the tokens that each row has had so far.
    Value slots;    // [N,T]: where these go, as row * length + position.
    Value wanted;   // [N]: the one token of each row whose logits are needed, as row * T + t.
  };
  static Sequences Continuing(Value positions, const Cache& cache);

  // None if they are 0 to T - 1 in each row.
  const std::optional<Value>& positions() const { return positions_; }
  // Causal attention, with the operands of nn::Attention.
  Value Attention(const Scope& scope, Value q, Value k, Value v, AttentionOptions options = {}) const;
  // Of [N,T,width], what the head must see.
  Value Wanted(Value x) const;

 private:
  Value Remember(const Scope& scope, const char* name, Value heads) const;

  std::optional<Value> positions_;
  std::optional<Value> documents_;
  std::optional<Cache> cache_;
};

}  // namespace sluice::nn
