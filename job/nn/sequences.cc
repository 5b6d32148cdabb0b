#include "job/nn/sequences.h"

#include "job/ops.h"

namespace sluice::nn {

Sequences Sequences::Packed(Value positions) {
  Sequences packed;
  packed.positions_ = positions;
  packed.documents_ = CumSum(Equal(positions, 0), 1);
  return packed;
}

Sequences Sequences::Continuing(Value positions, const Cache& cache) {
  Sequences continuing;
  continuing.positions_ = positions;
  continuing.cache_ = cache;
  return continuing;
}

Value Sequences::Remember(const Scope& scope, const char* name, Value heads) const {
  const int64_t rows = heads.dim(0);
  const Value before = scope.State(name, {rows * cache_->length, heads.dim(1), heads.dim(3)},
                                   Initializer::Constant(0), cache_->dtype);
  const Value after = Scatter(before, cache_->slots, Cast(Transpose(heads, {0, 2, 1, 3}), cache_->dtype), 0);
  scope.Assign(name, after);
  return Transpose(Reshape(after, {rows, cache_->length, heads.dim(1), heads.dim(3)}), {0, 2, 1, 3});
}

Value Sequences::Attention(const Scope& scope, Value q, Value k, Value v, AttentionOptions options) const {
  options.causal = true;
  options.query_segments = options.key_segments = documents_;
  if (!cache_) return nn::Attention(scope, q, k, v, options);
  options.offsets = cache_->offsets;
  const Value keys = Remember(scope, "keys", k);
  const Value values = Remember(scope, "values", v);
  return Cast(nn::Attention(scope, Cast(q, cache_->dtype), keys, values, options), q.dtype());
}

Value Sequences::Wanted(Value x) const {
  return cache_ ? Gather(Reshape(x, {-1, x.dim(-1)}), cache_->wanted, 0) : x;
}

}  // namespace sluice::nn
