#include "scheduler/rewrite/channels.h"

#include <algorithm>

#include "core/ops/ops.h"

namespace sluice {

ChannelTrail::ChannelTrail(const Rewriter& rewriter, int index)
    : rewriter_(&rewriter),
      start_(index),
      value_(rewriter.node(index).outputs[0]),
      channels_(rewriter.graph().shape(value_)[1]) {}

std::optional<ChannelTrail> ChannelTrail::From(const Rewriter& rewriter, int index) {
  const Node& node = rewriter.node(index);
  const TensorType type = rewriter.graph().type(node.outputs[0]);
  if (type.size() == 0 || (node.op == &ops::kMatMul && type.rank() != 2)) return std::nullopt;
  return ChannelTrail(rewriter, index);
}

std::optional<int> ChannelTrail::NextMap() {
  const Graph& graph = rewriter_->graph();
  const Origin& origin = rewriter_->node(start_).origin;
  while (const std::optional<int> index = rewriter_->SoleReader(value_)) {
    const Node& reader = rewriter_->node(*index);
    if (reader.origin.rate != origin.rate || reader.origin.role != origin.role) break;
    if (reader.op == &ops::kElementwise && reader.outputs.size() == 1 &&
        graph.type(reader.outputs[0]) == graph.type(value_)) {
      return index;
    }
    const std::optional<int64_t> axis = AxisAfter(reader);
    if (!axis) break;
    axis_ = *axis;
    views_.push_back(*index);
    Pass(*index);
  }
  return std::nullopt;
}

std::optional<int64_t> ChannelTrail::AxisAfter(const Node& view) const {
  if (view.op == &ops::kTranspose) {
    const Shape& order = view.attrs.As<ops::TransposeAttrs>().order;
    return std::ranges::find(order, axis_) - order.begin();
  }
  if (view.op != &ops::kReshape) return std::nullopt;
  const auto outer = [](const Shape& shape, int64_t axis) {
    return ElementCount({shape.begin(), shape.begin() + axis});
  };
  const Shape& shape = *view.attrs.shape();
  const int64_t before = outer(rewriter_->graph().shape(value_), axis_);
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (shape[axis] == channels_ && outer(shape, axis) == before) return axis;
  }
  return std::nullopt;
}

Shape ChannelTrail::VectorShape() const {
  Shape shape(rewriter_->graph().type(value_).rank() - axis_, 1);
  shape[0] = channels_;
  return shape;
}

bool ChannelTrail::IsPerChannel(ValueId operand) const {
  const TensorType type = rewriter_->graph().type(operand);
  const int64_t axis = type.rank() - std::ssize(VectorShape());
  return type.size() == 1 || (axis >= 0 && type.shape[axis] == type.size());
}

}  // namespace sluice
