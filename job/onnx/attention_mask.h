// Restates the masks of exported attention as the op's: causal, a window, and padding among the keys.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/ops/attention.h"
#include "job/onnx/inspector.h"

namespace sluice::onnx {

// Which keys each query sees. After a false, it says nothing more of use.
class AttentionMask {
 public:
  AttentionMask(Inspector& inspector, Shape scores);

  // Hides each key from each query for which the bool `condition` is not `seen_if`.
  bool Require(ValueId condition, bool seen_if);
  // Likewise for a constant. `sees` gives nothing for an element that neither shows nor hides its key.
  bool RequireConstant(ValueId value, const std::function<std::optional<bool>(float)>& sees);

  // Whether some keys may be hidden from all queries of a sample, so that a query may see none.
  bool padded() const { return !padding_.empty(); }
  // Sets `causal` and `window`, if they can say what the constants do.
  bool SetBand(ops::AttentionOptions& options) const;
  // Adds the nodes that make the segments.
  void SetSegments(Graph& graph, ops::AttentionOptions& options) const;

 private:
  struct Literal {
    ValueId condition = kNoValue;
    bool seen_if = true;
  };
  struct Keys {
    int64_t begin = 0;
    int64_t end = 0;

    bool operator==(const Keys&) const = default;
  };

  // The conditions that together say the same, or nothing if it cannot be taken apart.
  std::optional<std::vector<Literal>> PartsOf(Literal literal) const;
  bool RequireOrder(Literal literal);
  bool RequirePadding(Literal literal);
  // Whether the value varies along the scores' axis `from_end`, and no other.
  bool LiesAlong(ValueId value, size_t from_end) const;
  void Narrow(std::span<const Keys> keys);
  // The scores' shape, with one head and one query.
  Shape PaddingShape() const;

  Inspector& inspector_;
  Shape scores_;
  int64_t queries_;
  int64_t keys_;
  std::vector<Keys> seen_;  // By each query, as far as constants say. Empty until one hides a key.
  std::vector<Literal> padding_;
};

}  // namespace sluice::onnx
