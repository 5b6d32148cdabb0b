// Following the output channels of a convolution or matrix product through the nodes that read it.
#pragma once

#include <optional>
#include <vector>

#include "scheduler/rewrite/rewriter.h"

namespace sluice {

class ChannelTrail {
 public:
  // Starts at the output of node `index`. Nothing if that is empty, or a batch of matrices.
  static std::optional<ChannelTrail> From(const Rewriter& rewriter, int index);

  // Moves past views that keep the channels an axis of their own. Returns the next node, if it is the sole
  // reader, runs together with the first, and maps each element to one of the same type.
  std::optional<int> NextMap();
  // Moves to the output of that node.
  void Pass(int index) { value_ = rewriter_->node(index).outputs[0]; }

  ValueId value() const { return value_; }
  int64_t channels() const { return channels_; }
  // The views that were passed, in order.
  const std::vector<int>& views() const { return views_; }

  // The shape in which a vector of channels broadcasts along the current value.
  Shape VectorShape() const;
  // Whether an operand of the next node varies with nothing but the channel.
  bool IsPerChannel(ValueId operand) const;

 private:
  ChannelTrail(const Rewriter& rewriter, int index);
  std::optional<int64_t> AxisAfter(const Node& view) const;

  const Rewriter* rewriter_;
  int start_;
  ValueId value_;
  int64_t axis_ = 1;
  int64_t channels_;
  std::vector<int> views_;
};

}  // namespace sluice
